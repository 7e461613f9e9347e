// The launchers of attention, and of the kernels that make its queries, its cache entries and its lists of keys.
#pragma once

#include "cuda/device.h"
#include "workers/attention.h"

namespace jmo {

constexpr int kPageBlock = 64;  // the only one of int8 pages that the kernels take

// Calls `body` with whether pages with this block are int8, as a constant.
template <class Body>
void with_int8(int block, Body body) {
  if (block && block != kPageBlock) throw Error("no kernel takes int8 pages in blocks of ", block);
  block ? body(std::true_type{}) : body(std::false_type{});
}

// The same, after a 16-bit dtype.
template <class Body>
void with_format(DType dtype, int block, Body body) {
  with_int8(block, [&](auto int8) {
    if (dtype == DType::kBFloat16) return body(std::integral_constant<DType, DType::kBFloat16>{}, int8);
    body(std::integral_constant<DType, DType::kFloat16>{}, int8);
  });
}

void launch_attention(const Attention& attention, Queue queue);
// These leave the splits unmerged. They return false, having launched nothing, for sizes that they do not take.
bool launch_token_attention(const Attention& attention, Queue queue);
bool launch_wide_attention(const Attention& attention, Queue queue);

void launch_write_rows(const PageRows& rows, Queue queue);
void launch_read_rows(const PageRows& rows, Queue queue);

// What RoPE adds to each token's position in and after an image: one number for all its pairs, or one for each.
struct RopeOffsets {
  const int32_t* values;  // [tokens, columns], or null
  int columns;

  JMO_SHARED int at(int token, int pair) const { return values ? values[token * columns + (columns > 1) * pair] : 0; }
};

// From the QKV projection to queries and cache entries: the norms, the clip and RoPE.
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

// Latent attention's matrix: for each head, the rows that make its keys from a latent, and then those for its values.
struct LatentMatrix {
  int heads, plain_size, value_size;
  int rank;     // 256 or 512
  DType dtype;  // 16 bits
  const void* rows;

  JMO_SHARED const char* row(int head, int index) const {
    return static_cast<const char*>(rows) + (size_t(head) * (plain_size + value_size) + index) * rank * 2;
  }
};

// From latent attention's projections to queries that meet the latents directly, and to cache entries.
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
  int block;              // of the pages, whose latents are rotated if it is not zero
  const float* attended;  // [tokens, heads, rank]
  void* values;           // [tokens, heads, value_size]
};
void launch_latent_values(const LatentValues& latent, Queue queue);

// Lists the keys to which each token attends: those of the groups that score highest, and those of the unfinished
// group, in the order of their positions. See ops/indexed_attention.py.
struct Indexer {
  int sequences, tokens, heads, size, pairs, group, top_groups;
  int table_pages, most_groups;
  int scored_at_once;  // tokens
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
// Its last part alone, for queries that are turned and keys that are pooled already. See ops/best_groups.py.
void launch_best_groups(const Indexer& indexer, Queue queue);

}  // namespace jmo
