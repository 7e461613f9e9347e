// The kernels that take a chunk of prompts, with segments that are full, ragged and empty.
#include "cuda/chunk.h"

#include "formats/packings.h"
#include "kernel_tests/device_arrays.h"
#include "workers/pages.h"

namespace jmo::test {
namespace {

constexpr int kCount = 5, kTokens = kCount * kPageTokens;

TEST(products_of_a_chunk) {
  constexpr int kColumns = 512;
  DeviceArrays a;
  const int32_t* const counts = a.integers({kPageTokens, 5, 0, 0, 1});
  const std::vector<Format> packed = {packing_named("int8").format, packing_named("iq3_s").format};
  for (const DType dtype : kHalves) {
    for (const int band_rows : {71, 4100}) {
      for (const Bands& matrix :
           {a.matrix({Format::plain(dtype)}, band_rows, kColumns), a.matrix(packed, band_rows, kColumns)}) {
        const int rows = matrix.rows();
        launch_chunk_linear({matrix, kTokens, false, dtype, dtype, a.of(dtype, kTokens * kColumns), a.of(dtype, rows),
                             a.floats(kTokens * rows)},
                            counts, a.stream);
      }
    }
  }
  a.finish();
}

TEST(products_of_a_chunk_in_groups_and_in_splits) {
  constexpr int kParts = 3, kRows = kParts * 128, kColumns = kParts * kCellColumns;
  constexpr DType kType = DType::kBFloat16;
  DeviceArrays a;
  const int32_t* const counts = a.integers({kPageTokens, 5, 0, 0, 1});
  for (const Format format : {Format::plain(kType), packing_named("q8_0").format}) {
    const Bands matrix = a.matrix({format}, kRows, kColumns);
    for (const auto& [groups, splits] : {std::pair{kParts, 1}, {1, kParts}}) {
      launch_chunk_linear({matrix, kTokens, false, kType, kType, a.of(kType, kTokens * groups * kColumns), nullptr,
                           a.floats(splits * kTokens * kRows)},
                          counts, a.stream, groups, splits);
    }
  }
  a.finish();
}

TEST(delta_net_of_a_chunk) {
  constexpr int kSize = DeltaChunk::kSize;
  DeviceArrays a;
  for (const DType dtype : kFloatTypes) {
    DeltaChunk d{.segments = kCount, .key_heads = 1, .heads = 3, .taps = 3, .dtype = dtype, .epsilon = 1e-6f};
    d.stride = d.channels() + d.heads * (kSize + 2);
    d.counts = a.integers({kPageTokens, 21, 0, 0, 1}), d.continues = a.integers({0, 1, 0, 0, 0});
    d.projected = a.floats(kTokens * d.stride), d.convolution = a.of(dtype, d.channels() * d.taps);
    d.norm = a.of(dtype, kSize), d.log_rate = d.step_bias = a.floats(d.heads);
    d.window = a.floats(kCount * (d.taps - 1) * 3 * d.heads * kSize),
    d.memory = a.floats(kCount * d.heads * kSize * kSize);
    d.convolved = a.floats(kTokens * d.channels()), d.output = a.of(dtype, kTokens * d.heads * kSize);
    d.terms =
        reinterpret_cast<DeltaChunk::Terms*>(a.floats(kTokens / d.kRun * d.heads * sizeof(DeltaChunk::Terms) / 4));
    launch_delta_chunk(d, a.stream);
    d.heads = d.key_heads, d.lower_bound = -5, d.gates = d.steps = a.floats(kTokens * kSize);
    d.step_bias = a.floats(kSize), d.decayed = a.floats(kTokens / d.kRun * (d.kRun + 1) * kSize);
    launch_delta_chunk(d, a.stream);
  }
  a.finish();
}

}  // namespace
}  // namespace jmo::test
