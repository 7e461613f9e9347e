// The CPU's arithmetic. Every tier gives the same bits, provided that the caller holds an ExactMode.
#pragma once

#include "core/record.h"

namespace jmo {

class Kernels {
 public:
  // out[t][r] = row (first + r) of the matrix times x[t], plus its bias, for r < rows. Writes whole fours of r.
  virtual void project(const Matrix& matrix, int first, int rows, const float* const* x, float* const* out,
                       int tokens) const = 0;
  // The CPU's counterpart of tensor cores, for prompts: project, with the matrix and each x[t] in bfloat16. It is twice
  // as fast and rounds its own way. Few tiers have it.
  virtual bool has_bfloat16() const { return false; }
  virtual void project_bfloat16(const Matrix&, int, int, const char* const*, float* const*, int) const {}
  virtual void activate(const Activation& activation, const float* gate, const float* up, float* out, int n) const = 0;
  // sum += weight * y
  virtual void accumulate(float weight, const float* y, float* sum, int n) const = 0;

 protected:
  ~Kernels() = default;
};

// Each is in a file of its own, compiled for its instructions.
const Kernels& portable_kernels();
const Kernels& avx2_kernels();
const Kernels& avx512_kernels();

}  // namespace jmo
