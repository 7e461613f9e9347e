// The launchers of attention, and of the kernels that make its queries, its cache entries and its lists of keys.
//
// A slot is a token's place in the paged KV cache: page * kPageTokens + offset. To turn a vector is to apply RoPE, and
// to rotate one is to apply the Hadamard transform of the int8 cache; see `rotate` in ops/pages.py.
#pragma once

#include "cuda/device.h"
#include "workers/attention.h"

namespace jmo {

constexpr int kPageBlock = 64;  // columns that share a scale in int8 pages; the kernels take no other

// Calls `body(is int8)` with a compile-time constant. `block` is Pages::block.
template <class Body>
void with_int8(int block, Body body) {
  if (block && block != kPageBlock) throw Error("no kernel takes int8 pages in blocks of ", block);
  block ? body(std::true_type{}) : body(std::false_type{});
}

// Calls `body(dtype, is int8)` with compile-time constants. The dtype has 16 bits.
template <class Body>
void with_format(DType dtype, int block, Body body) {
  with_int8(block, [&](auto int8) {
    if (dtype == DType::kBFloat16) return body(std::integral_constant<DType, DType::kBFloat16>{}, int8);
    body(std::integral_constant<DType, DType::kFloat16>{}, int8);
  });
}

void launch_attention(const Attention& attention, Queue queue);
// The two special cases that launch_attention tries first. They leave the merging of splits to it. For sizes that they
// do not take, they launch nothing and return false.
bool launch_token_attention(const Attention& attention, Queue queue);
bool launch_wide_attention(const Attention& attention, Queue queue);

void launch_write_rows(const PageRows& rows, Queue queue);
void launch_read_rows(const PageRows& rows, Queue queue);

// What multimodal RoPE adds to the position of a token in or after an image: one number for all its pairs of columns,
// or one for each pair.
struct RopeOffsets {
  const int32_t* values;  // [tokens, columns], or null
  int columns;

  JMO_SHARED int at(int token, int pair) const { return values ? values[token * columns + (columns > 1) * pair] : 0; }
};

// From the QKV projection to queries and cache entries: the norms, the clip and RoPE. See ops/qkv.py.
struct QkvToCache {
  int tokens, heads, kv_heads, size, pairs;
  int value_size;                      // The cache has zeros in a value's other columns.
  int gate_columns;                    // of gates that follow the values: one for each head, or for each of its columns
  int stride;                          // of the projection's rows
  int query_norm_size, key_norm_size;  // one head's columns, or those of all
  bool norms_values;                   // each head's, with no scale
  bool values_are_keys;                // before their norms. The projection then has no values.
  DType dtype;                         // of the norms, the queries and the cache
  float epsilon, offset, clip, magnitude, value_scale;
  const float* projected;             // Queries, each followed by any gates that do not come last; keys; and values.
  const int32_t* positions;           // [tokens]
  const int32_t* slots;               // [tokens]: page * kPageTokens + offset; negative for padding
  const float* frequencies;           // [pairs]
  const void *query_norm, *key_norm;  // or null
  Pages pages;
  void* queries;
  float* gates;  // or null
  RopeOffsets rope_offsets;
};
void launch_qkv_to_cache(const QkvToCache& qkv, Queue queue);

// The up-projection of multi-head latent attention (MLA), `kv_b_proj`. Each head has `plain_size` rows that make the
// part of its key without RoPE from a latent, and then `value_size` rows that make its value.
struct LatentMatrix {
  int heads, plain_size, value_size;
  int rank;     // 256 or 512
  DType dtype;  // 16 bits
  const void* rows;

  JMO_SHARED const char* row(int head, int index) const {
    return static_cast<const char*>(rows) + (size_t(head) * (plain_size + value_size) + index) * rank * 2;
  }
};

// From MLA's projections to cache entries, and to absorbed queries: those multiplied by the keys' matrix, so that they
// can be scored against the cached latents directly. See ops/latent.py.
struct LatentToCache {
  LatentMatrix matrix;  // Its dtype is that of the norm, the absorbed queries and the cache.
  int tokens, pairs;
  bool interleaved;  // RoPE pairs neighbouring columns.
  float magnitude;
  Norm norm;
  const float* queries;      // [tokens, heads, plain_size + 2 * pairs]
  const float* latents;      // [tokens, rank + 2 * pairs]
  const int32_t* positions;  // [tokens]
  const int32_t* slots;      // as in QkvToCache
  const float* frequencies;  // [pairs]
  Pages pages;
  void* absorbed;  // [tokens, heads, rank + 2 * pairs]
  float growth;    // Queries are multiplied by 1 + growth * log(1 + position / period), with the quotient rounded down.
  int period;
};
void launch_latent_to_cache(const LatentToCache& latent, Queue queue);

// From each head's weighted sum of latents to its values.
struct LatentValues {
  LatentMatrix matrix;
  int tokens;
  int block;              // Pages::block. If it is not zero, the Hadamard transform is undone first.
  const float* attended;  // [tokens, heads, rank]
  void* values;           // [tokens, heads, value_size]
};
void launch_latent_values(const LatentValues& latent, Queue queue);

// The indexer of sparse attention. It scores the earlier groups of `group` tokens, and lists the keys to which each
// token attends: those of the `top_groups` best groups and of the unfinished one, in the order of their positions. See
// ops/indexed_attention.py.
struct Indexer {
  int sequences, tokens, heads, size, pairs, group, top_groups;
  int table_pages, most_groups;
  int scored_at_once;  // tokens for which `scores` has room
  DType dtype;         // 16 bits: of the norms, both kinds of key and the queries
  float magnitude;
  Norm query_norm, key_norm;
  const float* projected;                  // [sequences, tokens, heads + 1, size]: the queries, and then the key
  const int32_t *table, *starts, *counts;  // as in Attention
  const float* frequencies;                // [pairs]
  Pages keys;
  Pages pooled;      // A group's row is in the page of its last token.
  void* queries;     // scratch: [sequences, tokens, heads, size]
  uint32_t* scores;  // scratch: [scored_at_once, most_groups]
  int32_t* slots;    // [sequences, tokens, most_slots()]
  RopeOffsets rope_offsets;
  const float* weights;  // Null, or a row for each token, which starts with the factors of its heads' scores.
  int weights_stride;
  bool lists_groups;       // It lists the rows of the best groups in `pooled`, instead of any tokens.
  const int32_t* offsets;  // [sequences] or null, in a step: how many entries before each are of the same sequence

  JMO_SHARED int most_slots() const { return lists_groups ? top_groups : (top_groups + 1) * group - 1; }
};
void launch_indexer(const Indexer& indexer, Queue queue);
// Only the scoring and the listing, for queries that already have their RoPE and keys that are already pooled. See
// ops/best_groups.py.
void launch_best_groups(const Indexer& indexer, Queue queue);

}  // namespace jmo
