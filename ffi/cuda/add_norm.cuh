// A residual addition and the RMS norm after it, by a whole block.
#pragma once

#include "cuda/dense.h"
#include "cuda/quads.cuh"

namespace jmo {

// A warp has a span of 256 columns in registers, and several may have the same. Warps past the row's end only take part
// in the barrier.
class NormedRow {
 public:
  float value[8];  // this thread's; see read_quads

  __device__ __forceinline__ NormedRow(const AddNorm& norm, int span)
      : norm_(norm), span_(span), column_(span * kCellColumns + own_column()) {
    read(norm.dtype, norm.scale, 0, scale_);
  }

  // Only one block needs to `write` the results.
  __device__ __forceinline__ void compute(size_t row, bool write) {
    const size_t start = row * norm_.columns;
    float wide[8], narrow[8], squares = 0;
    // An absent term reads another array, since a branch would keep the loads apart.
    read(DType::kFloat32, norm_.x, start, value);
    read(DType::kFloat32, norm_.wide ? norm_.wide : norm_.x, start, wide);
    read(norm_.dtype, norm_.narrow ? norm_.narrow : norm_.x, start, narrow);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      value[i] += norm_.factor * ((norm_.wide ? wide[i] : 0) + (norm_.narrow ? narrow[i] : 0));
      if (is_real(i / 4)) squares = fmaf(value[i], value[i], squares);
    }
    if (write && norm_.total) store(DType::kFloat32, norm_.total, start);
    const int spans = (norm_.columns + kCellColumns - 1) / kCellColumns;
    const float gain = rsqrtf(block_sum(squares, span_, spans) / norm_.columns + norm_.epsilon);
#pragma unroll
    for (int i = 0; i < 8; ++i) value[i] = value[i] * gain * (scale_[i] + norm_.offset);
    round_quads(norm_.normed_dtype, value);
    if (write) store(norm_.normed_dtype, norm_.normed, start);
  }

 private:
  __device__ __forceinline__ bool is_real(int quad) const { return column_ + quad * kQuadDistance < norm_.columns; }

  __device__ __forceinline__ void read(DType dtype, const void* array, size_t start, float (&to)[8]) const {
    const int first = is_real(0) ? column_ : 0;
    read_quads(dtype, array, start + first, to, is_real(1) ? kQuadDistance : 0);
  }

  __device__ __forceinline__ void store(DType dtype, void* array, size_t start) const {
#pragma unroll
    for (int quad = 0; quad < 2; ++quad) {
      if (is_real(quad)) write_quad(dtype, array, start + column_ + quad * kQuadDistance, value + 4 * quad);
    }
  }

  const AddNorm& norm_;
  const int span_, column_;
  float scale_[8];
};

}  // namespace jmo
