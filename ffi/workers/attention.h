// The arguments of attention, on both backends. ops/attention.py holds its reference.
#pragma once

#include "workers/pages.h"

namespace jmo {

// Causal attention over a paged KV cache, which already holds the queries' own tokens.
struct Attention {
  int sequences, tokens, heads, kv_heads, key_size, value_size;
  int table_pages;    // A sequence's page `p` is entry `p % table_pages` of its table, so a window's table is a ring.
  int most_slots;     // in a sequence's list
  int window;         // how many tokens a query sees; zero for all
  int splits;         // the most parts into which a GPU cuts a sequence's keys
  int unsplit_pages;  // A prompt's keys get one split for each this many pages, up to `splits`.
  bool warpgroups;    // Whether Hopper may use wgmma.
  float scale;
  DType dtype, output_dtype;
  const void* queries;  // [sequences, tokens, heads, key_size]
  Pages pages;  // Their planes are each KV head's keys, then its values unless they are the keys' first columns.
  const int32_t* table;  // [sequences, table_pages]
  // On a GPU, in the place of the table: [sequences, most_slots], the keys of a sequence of one token, each as
  // page * kPageTokens + offset. A key's place in that list counts as its position.
  const int32_t* slots;
  const int32_t* starts;  // [sequences]: the first token's position
  const int32_t* counts;  // [sequences]: the real tokens; the others' output is zero
  const float* sinks;     // [heads] or, with `token_sinks`, [sequences, tokens, heads]; or null
  const float* gates;     // like the output, or null. Their sigmoids multiply it.
  void* output;           // [sequences, tokens, heads, value_size]
  float* partial;         // [sequences, tokens, heads, splits, value_size + 2], if there are several splits
  bool token_sinks, softplus_gates;
  // Null, or [sequences, tokens, heads, reach]: entry d is added to the score of the key d tokens before the query.
  const float* biases;
  int reach;
  // For latents of 512 columns: a sequence's keys after its `first_lengths` are in a second list, of other pages.
  Pages second_pages;
  const int32_t *second_slots, *first_lengths;
  int most_second_slots;
  // Null, or [sequences, rotated] for a step with several splits: the cosines and sines of a RoPE that is undone on
  // neighbouring pairs of the output's last columns.
  const float* turns;
  int rotated;

  JMO_SHARED float sink_of(size_t row) const { return sinks[token_sinks ? row : row % heads]; }
  JMO_SHARED float bias_of(size_t row, int distance) const {
    return unsigned(distance) < unsigned(reach) ? biases[row * reach + distance] : 0;
  }
  JMO_SHARED int group() const { return heads / kv_heads; }
  JMO_SHARED int first_visible(int position) const { return window && position >= window ? position - window + 1 : 0; }
  JMO_SHARED int page_of(int sequence, int position) const {
    return table[sequence * table_pages + position / kPageTokens % table_pages];
  }
  JMO_SHARED int plane_of_values(int kv_head) const { return pages.planes - kv_heads + kv_head; }
  // A KV head's queries are numbered token by token. Returns that query's row of `queries` and `output`.
  JMO_SHARED size_t row_of(int sequence, int kv_head, int query) const {
    return (size_t(sequence) * tokens + query / group()) * heads + kv_head * group() + query % group();
  }
};

}  // namespace jmo
