// One token of a gated delta net in one kernel, where XLA needs several. models/blocks/delta_step.py is its reference.
#pragma once

#include <cuda_runtime.h>

#include "core/arithmetic.h"

namespace jmo {

// Keys and values have 128 columns, the convolution has four taps, and each key head serves two value heads.
struct DeltaStep {
  int batch, key_heads;
  DType dtype;  // of convolution, norm and output
  float epsilon;
  const float* projected;
  const void *convolution, *norm;
  const float *log_rate, *step_bias;
  const bool* mask;
  float *window, *memory;  // updated in place
  void* output;
};

void launch_delta_step(const DeltaStep& step, cudaStream_t stream);

}  // namespace jmo
