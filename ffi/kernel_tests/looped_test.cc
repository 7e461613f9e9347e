// Inkling's kernels, for a sequence with a draft and a row of padding.
#include "cuda/looped.h"

#include "kernel_tests/device_arrays.h"

namespace jmo::test {
namespace {

constexpr int kTokens = 3;

TEST(short_convolution) {
  constexpr int kChannels = 200, kTaps = 4, kPlaces = 16;
  DeviceArrays a;
  for (const int heads : {0, 2}) {
    const int stride = kChannels + heads * kTaps;
    launch_short_convolution(
        {kTokens, kChannels, kTaps, heads, stride, kPlaces, DType::kFloat32, 0.5f, a.floats(kTokens * stride),
         a.integers({1, 1, -1}), a.integers({17, 18, 0}), a.floats(kChannels * kTaps),
         a.floats(2 * kPlaces * kChannels), a.floats(kTokens * kChannels)},
        a.stream);
  }
  a.finish();
}

TEST(depth_mix) {
  DeviceArrays a;
  for (const DType dtype : kFloatTypes) {
    for (const int messages : {0, 2}) {
      DepthMix m{
          .tokens = kTokens, .hidden = 328, .slots = 5, .outputs = 3, .queries_given = 1, .norms_given = 3, .rank = 72};
      const int all = m.outputs * m.hidden;
      m.slot = 2, m.sources = {2, {1, 2}}, m.messages = {messages, {3, 4}};
      m.dtype = dtype, m.epsilon = m.slot_epsilon = 1e-6f;
      m.x = a.floats(kTokens * m.slots * m.hidden), m.total = a.floats(kTokens * m.slots * m.hidden);
      m.term = a.floats(kTokens * m.hidden), m.queries = a.floats(m.hidden), m.message_queries = a.floats(all);
      m.norms = a.of(dtype, all), m.down = a.of(dtype, 2 * all * m.rank);
      m.forget = a.of(dtype, all * m.rank), m.admit = a.of(dtype, all * m.rank);
      for (void*& output : m.output) output = a.of(dtype, kTokens * m.hidden);
      m.pairs = a.floats(kTokens * 2 * all), m.normed_pairs = a.of(dtype, kTokens * 2 * all);
      m.inner = a.of(dtype, kTokens * m.outputs * m.rank);
      launch_depth_mix(m, a.stream);
      m.slot = -1, m.term = m.total = nullptr, m.queries = nullptr;  // The first source is then taken as it is.
      launch_depth_mix(m, a.stream);
    }
  }
  a.finish();
}

TEST(relative_heads) {
  constexpr int kSize = RelativeHeads::kSize;
  DeviceArrays a;
  RelativeHeads h{.tokens = kTokens, .heads = 4, .kv_heads = 2, .relative_size = 12, .reach = 200};
  h.stride = h.heads * (2 * kSize + h.relative_size + 1), h.floor = 8, h.dtype = DType::kBFloat16;
  h.longest = h.longest_relative = h.epsilon = h.growth = 0.1f;
  h.own = a.floats(kTokens * h.stride), h.positions = a.integers({17, 18, 0});
  h.keys = a.floats(kTokens * h.kv_heads * kSize), h.values = a.floats(kTokens * h.kv_heads * kSize);
  h.query_scale = a.of(h.dtype, h.heads * kSize), h.relative_scale = a.of(h.dtype, h.heads * h.relative_size);
  h.table = a.of(h.dtype, h.relative_size * h.reach);
  h.projected = a.floats(kTokens * 2 * (h.heads + h.kv_heads) * kSize);
  h.sinks = a.floats(kTokens * h.heads), h.biases = a.floats(kTokens * h.heads * h.reach);
  launch_relative_heads(h, a.stream);
  a.finish();
}

}  // namespace
}  // namespace jmo::test
