// The launchers of the kernels around DeepSeek-V4's attention, and of the one that mixes its residual streams.
#pragma once

#include "cuda/streams.h"
#include "workers/pages.h"

namespace jmo {

// From the projections of multi-query attention to queries and cache entries. See ops/shared_heads.py.
struct HeadsToCache {
  int tokens, heads, size, index_heads, index_size;
  int rotated;             // each head's last columns, which RoPE turns in neighbouring pairs
  int stride, key_stride;  // of projected and of keys
  DType dtype;             // of the norm, the queries and the cache
  float epsilon;
  const float* projected;  // the queries, and then the indexer's
  const float* keys;
  const int32_t* slots;  // [tokens]: page * kPageTokens + offset; negative for padding
  const float* turns;    // [tokens, rotated]: each pair's cosine and sine
  const void* key_norm;
  Pages pages;
  void *queries, *index_queries;
};
void launch_heads_to_cache(const HeadsToCache& heads, Queue queue);

// Appends a decode step's tokens to their sequences' rings of recent inputs. A token that ends a group also pools that
// group into one cache entry. See ops/compress.py.
struct Compress {
  int tokens, group, width, capacity, rotated;
  float epsilon;
  const float* projected;        // [tokens, 2 * width]: the values, and then the gates
  const int32_t* rows;           // of the ring; negative for padding. A sequence's tokens are neighbours.
  const int32_t* positions;      // [tokens]
  const int32_t* slots;          // of the entry, or negative for a token that ends no group
  const float* turns;            // as in HeadsToCache, or null
  const float* position_bias;    // [group, width]
  const void *norm, *norm_bias;  // With a bias, it is a layer norm of each token's values, and entries have none.
  Pages pages;
  float* recent;  // [rows, capacity, 2 * width]
};
void launch_compress(const Compress& compress, Queue queue);

// A manifold-constrained hyper-connection (mHC) over four residual streams. It makes a layer's input, which is a gated
// sum of the streams. It also makes the gates and the 4 x 4 mixing matrix with which the next connection adds that
// layer's output to the streams. See ops/sinkhorn.py.
struct MixStreams {
  static constexpr int kStreams = 4, kSpan = 256, kSums = 32;

  Streams streams;
  const float* term_mixing;  // [tokens, from, to], if there are terms
  Norm norm;                 // of the block's input. The streams' own has the same epsilon, and no scale.
  int rounds;                // of Sinkhorn's iteration. With none, the streams are only read.
  float floor;
  const float *matrix, *bias, *scales;  // or null, for the streams' mean
  float* total;                         // like x, if there are terms
  float *gates, *mixing;                // for the next connection; shaped like streams.gates and term_mixing
  void* normed;                         // [tokens, hidden]
  float* partial;                       // scratch: [tokens, spans of all streams, kSums]

  JMO_SHARED int logits() const { return !matrix ? 0 : rounds ? (2 + kStreams) * kStreams : kStreams; }
};
void launch_mix_streams(const MixStreams& mix, Queue queue);

}  // namespace jmo
