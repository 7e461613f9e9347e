// The launchers of the prefill kernels, which take a chunk of prompts.
//
// A chunk is a row of segments, each with room for kPageTokens tokens of one sequence. A segment's real tokens come
// first, and the rest is padding. The results for an empty segment need not be written.
#pragma once

#include "cuda/device.h"
#include "workers/dense.h"

namespace jmo {

// A dense layer. `counts` has the number of real tokens in each segment. x is in 16 bits, and the weights are rounded
// to its dtype.
// For `groups`, see launch_grouped_linear; here each group has a multiple of 128 rows.
// With `splits` (split-K), the columns are cut into that many equal parts. y is then [splits, tokens, rows], and the
// caller adds the parts up.
void launch_chunk_linear(const Linear& linear, const int32_t* counts, Queue queue, int groups = 1, int splits = 1);

// A gated delta net, from the result of its input projection to the input of its output projection. Keys and values
// have 128 columns, and the convolution has two to four taps. `window` is the convolution's state, and `memory` the
// recurrent state S of ops/delta_heads.py.
struct DeltaChunk {
  static constexpr int kSize = 128, kRun = 16;  // The tokens of a run are one set of matrix products.

  // What the rule needs of a run's keys and queries, for one head. t and s are tokens of the run.
  struct alignas(16) Terms {
    float solve[kRun][kRun];    // [t][s]: how much of s's error, against the memory at the start, corrects t
    float overlap[kRun][kRun];  // [t][s]: how much of s's correction t's query reads
    float since_start[kRun], until_end[kRun];  // the decays
  };

  int segments, key_heads, heads, taps;
  int stride;   // of projected
  DType dtype;  // of convolution, norm and output
  float epsilon;
  bool sigmoid_gate;         // on the output, instead of SiLU
  const int32_t* counts;     // [segments]: of real tokens
  const int32_t* continues;  // [segments]: whether it starts from the state that the one before it leaves
  const float* projected;    // the channels, the output's gates, and each head's beta and time step
  const void *convolution, *norm;
  const float *log_rate, *step_bias;
  float *window, *memory;  // of each segment: before the chunk, and then after that segment
  float* convolved;        // [tokens, channels]: queries, keys and values, and then what was read in the values' place
  Terms* terms;            // [runs, heads]
  void* output;            // not written beyond a segment's real tokens
  // Both are null, unless each key column has its own decay (Kimi Delta Attention). The output's gates and the time
  // steps then come from projections of their own, as [tokens, heads * 128], and `projected` lacks them.
  const float *gates = nullptr, *steps = nullptr;
  float lower_bound = 0;  // Used only with `steps`; see log_decay_of in recurrence.cuh.
  // Scratch, only with `steps`: [runs, heads, kRun + 1, kSize]. For each run, its keys decayed to the run's end, and
  // then each column's decay over the whole run.
  float* decayed = nullptr;

  JMO_SHARED int channels() const { return (2 * key_heads + heads) * kSize; }
  JMO_SHARED int value_channel(int head) const { return (2 * key_heads + head) * kSize; }
};
void launch_delta_chunk(const DeltaChunk& delta, Queue queue);

}  // namespace jmo
