// The launchers of the kernels that take a chunk of prompts. They leave the results of empty segments as they are.
#pragma once

#include "cuda/device.h"
#include "workers/dense.h"

namespace jmo {

// `counts` has each segment's real tokens. x is in 16 bits, and the weights are rounded to its dtype.
// For `groups`, see launch_grouped_linear. Here each has a multiple of 128 rows.
// With `splits`, y has the products of so many equal runs of the columns, one below the other.
void launch_chunk_linear(const Linear& linear, const int32_t* counts, Queue queue, int groups = 1, int splits = 1);

// A delta net between its two projections. Keys and values have 128 columns, and the convolution has two to four taps.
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
  // If they are not null, `projected` lacks them: [tokens, heads * 128], with a time step for each row of a memory.
  const float *gates = nullptr, *steps = nullptr;
  float lower_bound = 0;  // See log_decay_of in recurrence.cuh.
  // Scratch, with `steps`: [runs, heads, kRun + 1, kSize]. The keys as they are at a run's end, and its whole decays.
  float* decayed = nullptr;

  JMO_SHARED int channels() const { return (2 * key_heads + heads) * kSize; }
  JMO_SHARED int value_channel(int head) const { return (2 * key_heads + head) * kSize; }
};
void launch_delta_chunk(const DeltaChunk& delta, Queue queue);

}  // namespace jmo
