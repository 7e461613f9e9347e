// The kernels that mix residual streams, and dense layers in groups.
#include "cuda/compressed.h"

#include "cuda/dense.h"
#include "formats/packings.h"
#include "kernel_tests/device_arrays.h"

namespace jmo::test {
namespace {

TEST(streams_that_mix) {
  constexpr int kHidden = 768, kWidth = MixStreams::kStreams * kHidden;
  constexpr DType kType = DType::kFloat16;
  DeviceArrays a;
  for (const int tokens : {3, 67}) {
    const Streams streams{tokens,
                          MixStreams::kStreams,
                          kHidden,
                          kType,
                          a.floats(tokens * kWidth),
                          a.floats(tokens * kHidden),
                          a.of(kType, tokens * kHidden),
                          a.floats(tokens * 4)};
    launch_mix_streams(
        {streams, a.floats(tokens * 16), a.norm(kType, kHidden), 3, 1e-6f, a.floats(24 * kWidth), a.floats(24),
         a.floats(3), a.floats(tokens * kWidth), a.floats(tokens * 4), a.floats(tokens * 16),
         a.of(kType, tokens * kHidden), a.floats(tokens * kWidth / MixStreams::kSpan * MixStreams::kSums)},
        a.stream);
  }
  a.finish();
}

TEST(streams_that_are_only_read) {
  constexpr int kTokens = 3, kStreams = MixStreams::kStreams, kHidden = 768, kWidth = kStreams * kHidden;
  constexpr DType kType = DType::kBFloat16;
  DeviceArrays a;
  MixStreams mix{.streams = {kTokens, kStreams, kHidden, kType, a.floats(kTokens * kWidth)}};
  mix.norm = a.norm(kType, kHidden), mix.normed = a.of(kType, kTokens * kHidden);
  mix.partial = a.floats(kTokens * kWidth / MixStreams::kSpan * MixStreams::kSums);
  launch_mix_streams(mix, a.stream);  // their mean
  mix.matrix = a.floats(kStreams * kWidth), mix.bias = a.floats(kStreams), mix.scales = a.floats(1);
  launch_mix_streams(mix, a.stream);
  a.finish();
}

TEST(dense_layers_in_groups) {
  constexpr int kGroups = 3, kRows = kGroups * 96, kColumns = 320;
  constexpr DType kType = DType::kFloat32;  // of x
  DeviceArrays a;
  for (const Format format : {Format::plain(kHalves[0]), Format::plain(kHalves[1]), packing_named("q8_0").format}) {
    for (const int tokens : {1, 11}) {
      launch_grouped_linear({a.matrix({format}, kRows, kColumns), tokens, true, kType, kType,
                             a.of(kType, tokens * kGroups * kColumns), nullptr, a.floats(tokens * kRows)},
                            kGroups, a.stream);
    }
  }
  a.finish();
}

}  // namespace
}  // namespace jmo::test
