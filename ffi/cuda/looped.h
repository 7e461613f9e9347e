// The launchers of Inkling's decode kernels. Each struct has the arguments of the module of ops/ with its name, which
// describes the operation and holds its reference.
#pragma once

#include "cuda/device.h"
#include "workers/dense.h"

namespace jmo {

struct ShortConvolution {
  static constexpr int kMostTaps = 4;

  int tokens, channels, taps;
  int heads;   // If not zero, each one's taps for this token follow the channels.
  int stride;  // of x
  int places;  // of a ring
  DType dtype;
  float gain;
  const void* x;
  const int32_t* rows;  // negative for padding. A sequence's drafts follow its first entry.
  const int32_t* positions;
  const float* kernel;  // [channels, taps] with the token's own tap last or, with heads, [taps, channels] with it first
  float* ring;          // [rows, places, channels]
  float* y;             // [tokens, channels]
};
void launch_short_convolution(const ShortConvolution& convolution, Queue queue);

// Here a slot is one of the partial sums that the residual stream keeps side by side.
struct DepthMix {
  static constexpr int kMostSources = 8, kMostOutputs = 3;
  struct Slots {
    int count, at[kMostSources];
  };

  int tokens, hidden, slots, outputs;
  int queries_given, norms_given;  // one for all outputs, or one for each
  int rank;
  int slot;  // to which `term` is added, if there is a term
  bool replaces;
  Slots sources, messages;
  DType dtype;  // of the norms, the matrices and the outputs
  float epsilon, slot_epsilon;
  const float *x, *term;
  const float *queries, *message_queries;
  const void *norms, *down, *forget, *admit;
  float* total;  // like x, or null if there is no term
  void* output[kMostOutputs];
  // Scratch for the gates.
  float* pairs;        // [tokens, outputs, 2, hidden]: an output and its message
  void* normed_pairs;  // the same
  void* inner;         // [tokens, outputs, rank]
};
void launch_depth_mix(const DepthMix& mix, Queue queue);

struct RelativeHeads {
  static constexpr int kSize = 128, kMostRelativeSize = 16;

  int tokens, heads, kv_heads, relative_size, reach;
  int stride;  // of `own`
  int floor;
  DType dtype;  // of the weights
  float longest, longest_relative, epsilon, growth;
  const float* own;  // queries, gates, relative vectors and sinks
  const float *keys, *values;
  const int32_t* positions;
  const void *query_scale, *relative_scale, *table;
  float* projected;  // queries, keys, values and gates
  float *sinks, *biases;
};
void launch_relative_heads(const RelativeHeads& heads, Queue queue);

}  // namespace jmo
