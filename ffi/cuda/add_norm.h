// A residual addition and the RMS norm after it in one kernel. models/blocks/residual.py is its reference.
#pragma once

#include <cuda_runtime.h>

#include "core/arithmetic.h"

namespace jmo {

struct AddNorm {
  int rows, columns;
  DType dtype;  // of narrow, scale and normed
  float factor, epsilon, offset;
  const float* x;
  const void* scale;
  float* total;  // x + factor * (wide + narrow)
  void* normed;
  const float* wide = nullptr;  // Either term may be absent.
  const void* narrow = nullptr;
};

void launch_add_norm(const AddNorm& norm, cudaStream_t stream);

}  // namespace jmo
