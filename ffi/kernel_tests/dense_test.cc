// The kernels around the experts, but for attention's. Sizes are ragged where a kernel allows it.
#include "cuda/dense.h"

#include "cuda/blank.h"
#include "cuda/streams.h"
#include "formats/packings.h"
#include "kernel_tests/device_arrays.h"

namespace jmo::test {
namespace {

AddNorm pre_norm(DeviceArrays& a, DType dtype, int rows, int columns) {
  const int size = rows * columns;
  return {.rows = rows,
          .columns = columns,
          .dtype = dtype,
          .normed_dtype = dtype,
          .factor = 1,
          .x = a.floats(size),
          .wide = a.floats(size),
          .narrow = a.of(dtype, size),
          .of_total = a.norm(dtype, columns),
          .total = a.floats(size),
          .normed = a.of(dtype, size)};
}

// Alone, and then after a norm and with an adapter.
void multiply(const std::vector<Format>& formats, int band_rows, int columns, DType dtype, bool int8) {
  for (const int tokens : {1, 11}) {
    DeviceArrays a;
    const Bands matrix = a.matrix(formats, band_rows, columns);
    const int rows = matrix.rows(), rank = LowRank::kRankStep;
    const AddNorm norm = pre_norm(a, dtype, tokens, columns);
    const Linear linear{matrix, tokens, int8, dtype, dtype, norm.normed, a.of(dtype, rows), a.floats(tokens * rows)};
    const LowRank adapter{rank, a.floats(rank * columns), a.floats(rows * rank), a.floats(tokens * rank)};
    launch_linear(linear, {}, {}, a.stream);
    launch_blank(adapter.inner, tokens * rank * sizeof(float), a.stream);
    launch_linear(linear, adapter, norm, a.stream);
    launch_take_rows({matrix, 3, 2, 1, a.integers({-1, 17, rows}), dtype, a.of(dtype, 3 * 2 * columns)}, a.stream);
    a.finish();
  }
}

TEST(dense_layers_of_floats) {
  for (const DType dtype : kHalves) multiply({Format::plain(dtype)}, 21, 2368, dtype, false);
}

TEST(dense_layers_in_every_packing) {
  for (int index = 0; index < kPackings; ++index) {
    const NamedPacking packing = packing_at(index);
    if (packing.is_grouped()) continue;
    const int columns = packing.gguf.columns == kCellColumns ? 512 : 320;
    for (const bool int8 : {false, true}) multiply({packing.format}, 21, columns, DType::kBFloat16, int8);
  }
}

TEST(dense_layers_that_are_long_or_tall) {
  const Format int8 = packing_named("int8").format;
  with_each_profile([&] {
    multiply({int8, packing_named("iq3_s").format, packing_named("q6_k").format}, 17, 4608, DType::kFloat16, true);
    multiply({packing_named("int4").format}, 1770, 512, DType::kBFloat16, true);
  });
}

TEST(a_head_for_two_tokens) {
  constexpr int kRows = 65557, kColumns = 2048, kTokens = 2;
  constexpr DType kType = DType::kBFloat16;
  with_each_profile([&] {
    DeviceArrays a;
    const Bands matrix = a.matrix({packing_named("int8").format}, kRows, kColumns);
    const void* x = a.of(kType, kTokens * kColumns);
    launch_linear({matrix, kTokens, true, kType, kType, x, nullptr, a.floats(kTokens * kRows)}, {}, {}, a.stream);
    a.finish();
  });
}

TEST(dense_layers_that_share_a_kernel_or_reorder_x) {
  constexpr int kColumns = 512;
  constexpr DType kType = DType::kBFloat16;
  DeviceArrays a;
  const AddNorm norm = pre_norm(a, kType, 1, kColumns);
  const auto layer = [&](const char* packing, int rows) {
    const Bands matrix = a.matrix({packing_named(packing).format}, rows, kColumns);
    return Linear{matrix, 1, true, kType, kType, norm.normed, nullptr, a.floats(rows)};
  };
  Linear first = layer("int8", 70);
  const Linear second = layer("q6_k", 21);
  CHECK(can_share_kernel(first, second));
  launch_tiled_linear(first, {}, norm, a.stream, &second);
  first.run_shift = 8, first.run[0] = 1, first.run[1] = 0;
  launch_linear(first, {}, norm, a.stream);
  a.finish();
}

// As a shared expert's last product does on a card before Hopper. A fork exists only in a graph.
TEST(dense_layers_in_a_second_branch_of_a_graph) {
  constexpr int kRows = 21, kColumns = 320;
  constexpr DType kType = DType::kBFloat16;
  for (const Format format : {Format::plain(kType), packing_named("int8").format}) {
    for (const int tokens : {1, 3}) {
      DeviceArrays a;
      const AddNorm before = pre_norm(a, kType, tokens, kColumns), beside = pre_norm(a, kType, tokens, kColumns);
      const Linear linear{a.matrix({format}, kRows, kColumns),
                          tokens,
                          true,
                          kType,
                          kType,
                          before.normed,
                          nullptr,
                          a.floats(tokens * kRows),
                          true};
      check(cudaStreamBeginCapture(a.stream, cudaStreamCaptureModeRelaxed), "starting a capture");
      Fork fork(a.stream);
      launch_add_norm(before, a.stream);
      fork.mark();
      launch_add_norm(beside, a.stream);
      cudaStream_t branch = a.stream;
      fork.run(a.stream, [&](Queue queue) { branch = queue.stream, launch_linear(linear, {}, {}, queue); });
      cudaGraph_t graph;
      cudaGraphExec_t executable;
      check(cudaStreamEndCapture(a.stream, &graph), "ending a capture");  // It fails unless the branch has joined.
      CHECK(branch != a.stream);
      check(cudaGraphInstantiate(&executable, graph, 0), "preparing a graph");
      check(cudaGraphLaunch(executable, a.stream), "launching a graph");
      a.finish();
      cudaGraphExecDestroy(executable), cudaGraphDestroy(graph);
    }
  }
}

TEST(norms_and_activations) {
  DeviceArrays a;
  for (const DType dtype : kFloatTypes) {
    AddNorm norm = pre_norm(a, dtype, 3, 300);
    launch_add_norm(norm, a.stream);
    norm.scalar = a.floats(1), norm.of_wide = norm.of_narrow = norm.of_terms = a.norm(dtype, 300);
    launch_add_norm(norm, a.stream);
    launch_activate({2, 300, 601, {}, true, dtype, a.floats(2 * 601), a.of(dtype, 2 * 300)}, a.stream);
  }
  a.finish();
}

constexpr int kEntries = 4;

// For entries of the rows {1, 1, 1, -1}. Both of the last step's drafts were accepted.
Drafts two_drafts(DeviceArrays& a, int columns) {
  const int32_t* const entries = a.integers({0, 2, 2, 1, 0, 2, 2, 0, 2, 0, 0, 0});
  return {reinterpret_cast<const StepEntry*>(entries), a.floats(2 * 2 * columns), 2, columns};
}

TEST(recurrences) {
  constexpr int kSize = 128, kHeads = 2, kStates = 2, kTaps = 3;
  DeviceArrays a;
  const int32_t* const rows = a.integers({1, 1, 1, -1});
  for (const DType dtype : kFloatTypes) {
    constexpr int kChannels = (2 + kHeads) * kSize, kStride = kChannels + kHeads * (kSize + 2);
    for (const auto& [batch, by_column] : {std::pair{1, false}, {kEntries, false}, {1, true}, {kEntries, true}}) {
      const float* const apart = by_column ? a.floats(batch * kHeads * kSize) : nullptr;
      launch_delta_step({.batch = batch,
                         .key_heads = 1,
                         .heads = kHeads,
                         .taps = kTaps,
                         .stride = kStride,
                         .dtype = dtype,
                         .epsilon = 1e-6f,
                         .projected = a.floats(batch * kStride),
                         .rows = rows,
                         .convolution = a.of(dtype, kChannels * kTaps),
                         .norm = a.of(dtype, kSize),
                         .log_rate = a.floats(kHeads),
                         .step_bias = a.floats(by_column ? kHeads * kSize : kHeads),
                         .window = a.floats(kStates * (kTaps - 1) * 3 * kHeads * kSize),
                         .memory = a.floats(kStates * kHeads * kSize * kSize),
                         .output = a.of(dtype, batch * kHeads * kSize),
                         .drafts = two_drafts(a, kHeads * ((4 + by_column) * kSize + 4)),
                         .gates = apart,
                         .steps = apart,
                         .lower_bound = by_column && batch > 1 ? -5.f : 0.f},
                        a.stream);
    }
    MambaStep m{.batch = kEntries, .heads = 4, .head_size = 12, .groups = 2, .state_size = 100, .taps = kTaps};
    m.stride = m.width() + m.channels() + m.heads, m.dtype = dtype, m.epsilon = 1e-6f;
    m.projected = a.floats(m.batch * m.stride), m.rows = rows;
    m.convolution = a.of(dtype, m.channels() * kTaps), m.convolution_bias = a.of(dtype, m.channels());
    m.norm = a.of(dtype, m.width()), m.log_rate = m.step_bias = m.skip = a.floats(m.heads);
    m.window = a.floats(kStates * (kTaps - 1) * m.channels()), m.memory = a.floats(kStates * m.state_size * m.width());
    m.output = a.of(dtype, m.batch * m.width()), m.scratch = a.floats(m.batch * m.channels());
    m.drafts = two_drafts(a, m.stride), m.replayed = a.floats(m.batch * m.drafts.most * m.channels());
    launch_mamba_step(m, a.stream);
  }
  a.finish();
}

TEST(residual_streams) {
  constexpr int kTokens = kEntries, kCount = 3, kHidden = 320, kRank = 64, kWidth = kCount * kHidden,
                kAll = kTokens * kWidth;
  DeviceArrays a;
  for (const DType dtype : kHalves) {
    const Streams streams{kTokens,
                          kCount,
                          kHidden,
                          dtype,
                          a.floats(kAll),
                          a.floats(kTokens * kHidden),
                          a.of(dtype, kTokens * kHidden),
                          a.floats(kTokens * kCount)};
    for (const Format format : {Format::plain(dtype), packing_named("int8").format, packing_named("q4_0").format}) {
      launch_hyper_connection({.streams = streams,
                               .norm = a.norm(dtype, kWidth),
                               .down = a.matrix({format}, kRank + kCount, kWidth),
                               .up = a.matrix({format}, kWidth, kRank),
                               .total = a.floats(kAll),
                               .gates = a.floats(kTokens * kCount),
                               .mixed = a.of(dtype, kTokens * kHidden),
                               .normed = a.floats(kAll),
                               .partial = a.floats(kTokens * kCount * (kRank + kCount))},
                              a.stream);
    }
    constexpr int kTaps = 3, kDilation = 2, kStride = kWidth + kHidden;
    const void* const scale = a.of(dtype, kWidth);
    launch_ngram_step({streams, kTaps, kDilation, kStride, 1e-6f, a.floats(kTokens * kStride),
                       a.integers({1, 1, 1, -1}), scale, scale, scale, a.of(dtype, kWidth * kTaps),
                       a.floats(2 * (kTaps - 1) * kDilation * kWidth), a.floats(kAll), two_drafts(a, kWidth)},
                      a.stream);
  }
  a.finish();
}

}  // namespace
}  // namespace jmo::test
