// The CPU's arithmetic. Every tier gives the same bits, provided that the caller holds an ExactMode.
#pragma once

#include "formats/int8_activations.h"
#include "workers/dense.h"

namespace jmo {

// A row of keys or of values is key_size columns after the one before.
struct KeysAndValues {
  DType dtype;
  int count, key_size, value_size;
  const char *keys, *values;
  const float* biases = nullptr;  // what is added to each key's score
};

// One query's softmax over the keys that it has met so far.
struct OnlineSoftmax {
  float peak, total;
  float* sums;  // [value_size], not yet divided by the total
};

// The most tokens that the kernels take in one go.
constexpr int kTokensAtOnce = 48;

class Kernels {
 public:
  // out[t][r] = row (first + r) of the matrix times x[t], plus its bias, for r < rows. Writes whole fours of r, or
  // whole tiles, at whose start `first` must then be.
  virtual void project(const Matrix& matrix, int first, int rows, const float* const* x, float* const* out,
                       int tokens) const = 0;
  // project, for tiles of integer codes. Each x[t] is from quantize(), and they are evenly spaced.
  virtual void project_integers(const Matrix& matrix, int first, int rows, const Int8Cell* const* x, float* const* out,
                                int tokens) const = 0;
  virtual void quantize(const float* x, int columns, Int8Cell* to) const = 0;
  // The CPU's counterpart of tensor cores, for prompts: project, with the matrix and each x[t] in bfloat16. It is twice
  // as fast and rounds its own way. Few tiers have it.
  virtual bool has_bfloat16() const { return false; }
  virtual void project_bfloat16(const Matrix&, int, int, const char* const*, float* const*, int) const {}
  virtual void activate(const Activation& activation, const float* gate, const float* up, float* out, int n) const = 0;
  // sum += weight * y
  virtual void accumulate(float weight, const float* y, float* sum, int n) const = 0;
  // Adds up to kPageTokens keys and values to a query's softmax. The sizes are multiples of 16.
  // This one's bits differ between tiers.
  virtual void attend(const float* query, float scale, const KeysAndValues& cached, OnlineSoftmax& softmax) const = 0;

 protected:
  ~Kernels() = default;
};

}  // namespace jmo
