// The kernels that write and read the KV cache, for two sequences in four pages.
#include "cuda/attention.h"

#include "cuda/compressed.h"
#include "kernel_tests/device_arrays.h"

namespace jmo::test {
namespace {

constexpr int kPages = 4, kTablePages = 3, kBlocks[] = {0, kPageBlock};
const std::vector<int32_t> kTable = {2, 0, 3, 1, 1, 1}, kStarts = {130, 0}, kSlots = {5, -1, kPages * kPageTokens - 1};

Pages make_pages(DeviceArrays& a, int planes, int columns, DType dtype, int block, int rows = kPageTokens) {
  const int row_bytes = block ? columns : columns * size_of(dtype);
  const int plane_bytes = rows * (row_bytes + (block ? 2 * columns / block : 0));
  std::vector<uint64_t> addresses(kPages);
  for (uint64_t& address : addresses) address = reinterpret_cast<uint64_t>(a.of(DType::kByte, planes * plane_bytes));
  return {kPages, planes, rows, columns, dtype, block, row_bytes, plane_bytes, a.copy_of(addresses), nullptr};
}

Attention make_attention(DeviceArrays& a, int tokens, int splits, int key_size, DType dtype, int block) {
  const bool is_latent = key_size == 320 || key_size == 576;
  const int heads = 6, kv_heads = is_latent ? 1 : 2, value_size = key_size - 64 * (is_latent || key_size == 192);
  const int rows = 2 * tokens * heads;
  return {.sequences = 2,
          .tokens = tokens,
          .heads = heads,
          .kv_heads = kv_heads,
          .key_size = key_size,
          .value_size = value_size,
          .table_pages = kTablePages,
          .splits = splits,
          .unsplit_pages = 1,
          .warpgroups = splits > 1,
          .scale = 0.1f,
          .dtype = dtype,
          .output_dtype = is_latent ? DType::kFloat32 : dtype,
          .queries = a.of(dtype, rows * key_size),
          .pages = make_pages(a, is_latent ? 1 : 2 * kv_heads, key_size, dtype, block),
          .table = a.integers(kTable),
          .starts = a.integers(kStarts),
          .counts = a.integers({tokens, tokens / 2}),
          .sinks = is_latent ? nullptr : a.floats(heads),
          .gates = is_latent ? nullptr : a.floats(rows * value_size),
          .output = a.of(is_latent ? DType::kFloat32 : dtype, rows * value_size),
          .partial = a.floats(rows * splits * (value_size + 2)),
          .biases = key_size == 128 ? a.floats(rows * 70) : nullptr,
          .reach = key_size == 128 ? 70 : 0};
}

TEST(attention_at_every_size) {
  for (const DType dtype : kHalves) {
    for (const int block : kBlocks) {
      DeviceArrays a;
      for (const int key_size : {64, 128, 192, 256, 320, 512, 576}) {
        launch_attention(make_attention(a, 1, 2, key_size, dtype, block), a.stream);
        for (const int splits : {1, 2})
          launch_attention(make_attention(a, 7, splits, key_size, dtype, block), a.stream);
      }
      Attention listed = make_attention(a, 1, 2, 128, dtype, block);
      std::vector<int32_t> slots(2 * (kStarts[0] + 1));
      for (size_t i = 0; i < slots.size(); ++i) slots[i] = 7 * i % (kPages * kPageTokens);
      listed.table = nullptr, listed.table_pages = 0, listed.slots = a.integers(slots),
      listed.most_slots = slots.size() / 2;
      launch_attention(listed, a.stream);
      Attention latents = make_attention(a, 1, 2, 512, dtype, block);
      latents.kv_heads = 1, latents.pages = make_pages(a, 1, 512, dtype, block);
      latents.table = nullptr, latents.slots = listed.slots, latents.most_slots = listed.most_slots;
      latents.turns = a.floats(2 * 64), latents.rotated = 64;
      if (!block) {
        latents.second_pages = make_pages(a, 1, 512, dtype, 0, 16), latents.first_lengths = a.integers({128, 0});
        latents.second_slots = a.integers({63, 0, 17, 0, 0, 0}), latents.most_second_slots = 3;
      }
      launch_attention(latents, a.stream);
      a.finish();
    }
  }
}

TEST(attention_in_a_window_with_sinks_for_each_token_and_softplus_gates) {
  DeviceArrays a;
  for (const int key_size : {128, 256}) {
    for (const int tokens : {1, 7}) {
      for (const int splits : {1, 2}) {
        Attention own = make_attention(a, tokens, splits, key_size, DType::kBFloat16, 0);
        own.window = 100, own.token_sinks = own.softplus_gates = true;
        own.sinks = a.floats(own.sequences * tokens * own.heads);
        launch_attention(own, a.stream);
      }
    }
  }
  a.finish();
}

TEST(entries_of_the_cache) {
  constexpr int kTokens = 3, kHeads = 4, kKvHeads = 2, kSize = 128, kPairs = 32;
  DeviceArrays a;
  const int32_t *const positions = a.integers({5, 0, 255}), *const slots = a.integers(kSlots);
  const float* const frequencies = a.floats(kPairs);
  for (const DType dtype : kFloatTypes) {
    for (const int block : kBlocks) {
      const Pages pages = make_pages(a, 2 * kKvHeads, kSize, dtype, block);
      launch_qkv_to_cache({.tokens = kTokens,
                           .heads = kHeads,
                           .kv_heads = kKvHeads,
                           .size = kSize,
                           .pairs = kPairs,
                           .value_size = kSize,
                           .stride = 2 * (kHeads + kKvHeads) * kSize,
                           .query_norm_size = kSize,
                           .key_norm_size = kKvHeads * kSize,
                           .dtype = dtype,
                           .epsilon = 1e-6f,
                           .clip = INFINITY,
                           .magnitude = 1,
                           .projected = a.floats(kTokens * 2 * (kHeads + kKvHeads) * kSize),
                           .positions = positions,
                           .slots = slots,
                           .frequencies = frequencies,
                           .query_norm = a.of(dtype, kSize),
                           .key_norm = a.of(dtype, kKvHeads * kSize),
                           .pages = pages,
                           .queries = a.of(dtype, kTokens * kHeads * kSize),
                           .gates = a.floats(kTokens * kHeads * kSize)},
                          a.stream);
      const PageRows moved{pages, kTokens, slots, a.floats(kTokens * pages.planes * kSize)};
      launch_write_rows(moved, a.stream), launch_read_rows(moved, a.stream);
      if (dtype == DType::kFloat32) continue;

      for (const int rank : {256, 512}) {
        const int entry = rank + 2 * kPairs, rows = kTokens * kHeads;
        const LatentMatrix matrix{kHeads, kSize, kSize, rank, dtype, a.of(dtype, kHeads * 2 * kSize * rank)};
        launch_latent_to_cache(
            {matrix, kTokens, kPairs, true, 1, a.norm(dtype, rank), a.floats(rows * (kSize + 2 * kPairs)),
             a.floats(kTokens * entry), positions, slots, frequencies, make_pages(a, 1, entry, dtype, block),
             a.of(dtype, rows * entry), 0.1f, 100},
            a.stream);
        launch_latent_values({matrix, kTokens, block, a.floats(rows * rank), a.of(dtype, rows * kSize)}, a.stream);
      }
    }
  }
  a.finish();
}

TEST(entries_of_the_cache_with_other_values_and_gates) {
  constexpr int kTokens = 3, kHeads = 4, kKvHeads = 2, kSize = 192, kPairs = 32;
  constexpr DType kType = DType::kBFloat16;
  struct Layout {
    int value_size, gate_columns;
    bool values_are_keys;
  };
  DeviceArrays a;
  for (const Layout layout : {Layout{128, kHeads, false}, {kSize, kHeads * kSize, false}, {kSize, 0, true}}) {
    QkvToCache q{.tokens = kTokens, .heads = kHeads, .kv_heads = kKvHeads, .size = kSize, .pairs = kPairs};
    q.value_size = layout.value_size, q.gate_columns = layout.gate_columns;
    q.norms_values = q.values_are_keys = layout.values_are_keys;
    q.stride = (kHeads + kKvHeads) * kSize + (q.values_are_keys ? 0 : kKvHeads * q.value_size) + q.gate_columns;
    q.dtype = kType, q.epsilon = 1e-6f, q.clip = q.magnitude = q.value_scale = 1;
    q.projected = a.floats(kTokens * q.stride), q.frequencies = a.floats(kPairs);
    q.positions = a.integers({5, 0, 255}), q.slots = a.integers(kSlots);
    q.rope_offsets = {a.integers({-3, 0, -3}), 1};
    q.pages = make_pages(a, 2 * kKvHeads, kSize, kType, 0), q.queries = a.of(kType, kTokens * kHeads * kSize);
    q.gates = q.gate_columns ? a.floats(kTokens * kHeads * kSize) : nullptr;
    launch_qkv_to_cache(q, a.stream);
  }
  a.finish();
}

TEST(entries_of_latents_without_rope) {
  constexpr int kTokens = 3, kHeads = 4, kSize = 128, kRank = 512;
  constexpr DType kType = DType::kBFloat16;
  DeviceArrays a;
  const LatentMatrix matrix{kHeads, kSize, kSize, kRank, kType, a.of(kType, kHeads * 2 * kSize * kRank)};
  launch_latent_to_cache({matrix, kTokens, 0, false, 1, a.norm(kType, kRank), a.floats(kTokens * kHeads * kSize),
                          a.floats(kTokens * kRank), a.integers({5, 0, 255}), a.integers(kSlots), nullptr,
                          make_pages(a, 1, kRank, kType, 0), a.of(kType, kTokens * kHeads * kRank), 0, 1},
                         a.stream);
  a.finish();
}

void run_indexer(DType dtype, int tokens, int scored_at_once, int heads = 4) {
  DeviceArrays a;
  Indexer i{.sequences = 2, .tokens = tokens, .heads = heads, .size = 128, .pairs = 16, .group = 4, .top_groups = 8};
  const int rows = i.sequences * i.tokens;
  i.table_pages = kTablePages, i.most_groups = kTablePages * kPageTokens / i.group, i.scored_at_once = scored_at_once;
  i.dtype = dtype, i.magnitude = 1, i.query_norm = i.key_norm = a.norm(dtype, i.size);
  i.projected = a.floats(rows * (i.heads + 1) * i.size), i.frequencies = a.floats(i.pairs);
  i.table = a.integers(kTable), i.counts = a.integers({tokens, tokens - 1});
  i.starts = a.integers({kStarts[0] / tokens * tokens, 0});
  i.keys = make_pages(a, 1, i.size, dtype, 0), i.pooled = make_pages(a, 1, i.size, dtype, 0, kPageTokens / i.group);
  i.queries = a.of(dtype, rows * i.heads * i.size);
  i.scores = a.copy_of(std::vector<uint32_t>(i.scored_at_once * i.most_groups));
  i.slots = a.integers(std::vector<int32_t>(rows * i.most_slots()));
  i.rope_offsets = {a.integers(std::vector<int32_t>(rows * i.pairs, -3)), i.pairs};
  launch_indexer(i, a.stream);
  i.weights = a.floats(rows * i.heads), i.weights_stride = i.heads, i.lists_groups = true;
  launch_best_groups(i, a.stream);
  a.finish();
}

TEST(shared_heads_and_their_pooled_entries) {
  constexpr int kTokens = 3, kSize = 512, kRotated = 64, kStride = 2 * kSize + 3 * 128, kCapacity = 24;
  constexpr DType kType = DType::kBFloat16;
  DeviceArrays a;
  const float* const turns = a.floats(kTokens * kRotated);
  launch_heads_to_cache(
      {kTokens, 2, kSize, 3, 128, kRotated, kStride, kSize, kType, 1e-6f, a.floats(kTokens * kStride),
       a.floats(kTokens * kSize), a.integers(kSlots), turns, a.of(kType, kSize), make_pages(a, 1, kSize, kType, 0),
       a.of(kType, kTokens * 2 * kSize), a.of(kType, kTokens * 3 * 128)},
      a.stream);
  for (const bool has_rope : {true, false}) {  // DeepSeek-V4's entries, and GLM-5.3's with their layer norm
    launch_compress(
        {kTokens, 4, 2 * kSize, kCapacity, has_rope ? kRotated : 0, 1e-6f, a.floats(kTokens * 4 * kSize),
         a.integers({1, 1, -1}), a.integers({26, 27, 0}), a.integers({-1, 63, -1}), has_rope ? turns : nullptr,
         a.floats(4 * 2 * kSize), a.of(kType, kSize), has_rope ? nullptr : a.of(kType, kSize),
         make_pages(a, 1, kSize, kType, 0, 16), a.floats(2 * kCapacity * 4 * kSize)},
        a.stream);
  }
  a.finish();
}

TEST(indexer) {
  for (const DType dtype : kHalves) run_indexer(dtype, 3, 4), run_indexer(dtype, kPageTokens, kPageTokens);
  run_indexer(DType::kBFloat16, kPageTokens, kPageTokens, 32);  // With so many heads, blocks share a segment's tokens.
}

}  // namespace
}  // namespace jmo::test
