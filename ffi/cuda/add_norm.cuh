// A residual addition and the RMS norm after it, by a whole block.
#pragma once

#include "cuda/dense.h"
#include "cuda/quads.cuh"

namespace jmo {

// The eight columns of a row that one thread holds. A warp holds a span of 256 columns, laid out as in quads.cuh.
class OwnColumns {
 public:
  __device__ __forceinline__ OwnColumns(int columns, int span)
      : columns_(columns), column_(span * kCellColumns + own_column()) {}

  // Past the row's end it reads other columns, which `squares` and `store` leave out.
  __device__ __forceinline__ void read(DType dtype, const void* array, size_t start, float (&to)[8]) const {
    const int first = is_real(0) ? column_ : 0;
    read_quads(dtype, array, start + first, to, is_real(1) ? kQuadDistance : 0);
  }

  __device__ __forceinline__ float squares(const float (&value)[8]) const {
    float sum = 0;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      if (is_real(i / 4)) sum = fmaf(value[i], value[i], sum);
    }
    return sum;
  }

  // `squares` is the whole row's sum.
  __device__ __forceinline__ void normalize(const Norm& norm, const float (&scale)[8], float squares,
                                            float (&value)[8]) const {
    const float gain = rsqrtf(squares / columns_ + norm.epsilon) * norm.gain;
#pragma unroll
    for (int i = 0; i < 8; ++i) value[i] = value[i] * gain * (scale[i] + norm.offset);
  }

  __device__ __forceinline__ void store(DType dtype, void* array, size_t start, const float (&value)[8]) const {
#pragma unroll
    for (int quad = 0; quad < 2; ++quad) {
      if (is_real(quad)) write_quad(dtype, array, start + column_ + quad * kQuadDistance, value + 4 * quad);
    }
  }

 private:
  __device__ __forceinline__ bool is_real(int quad) const { return column_ + quad * kQuadDistance < columns_; }

  const int columns_, column_;
};

// One row of an AddNorm that is_pre_norm(). The constructor loads the norm's scale, so it may run before
// await_previous(). The whole block calls compute(), which has a barrier. Several warps may hold the same span, and
// warps past the row's end only take part in the barrier.
class NormedRow {
 public:
  float value[8];  // this thread's

  __device__ __forceinline__ NormedRow(const AddNorm& norm, int span)
      : norm_(norm), span_(span), own_(norm.columns, span) {
    own_.read(norm.dtype, norm.of_total.scale, 0, scale_);
  }

  // Several blocks may compute the same row. Only one of them needs to `write` the results.
  __device__ __forceinline__ void compute(size_t row, bool write) {
    const size_t start = row * norm_.columns;
    float wide[8], narrow[8];
    // For an absent term, x is loaded and ignored. A branch would stop the loads from being issued together.
    own_.read(DType::kFloat32, norm_.x, start, value);
    own_.read(DType::kFloat32, norm_.wide ? norm_.wide : norm_.x, start, wide);
    own_.read(norm_.dtype, norm_.narrow ? norm_.narrow : norm_.x, start, narrow);
#pragma unroll
    for (int i = 0; i < 8; ++i)
      value[i] += norm_.factor * ((norm_.wide ? wide[i] : 0) + (norm_.narrow ? narrow[i] : 0));
    if (write && norm_.total) own_.store(DType::kFloat32, norm_.total, start, value);
    const int spans = (norm_.columns + kCellColumns - 1) / kCellColumns;
    own_.normalize(norm_.of_total, scale_, block_sum(own_.squares(value), span_, spans), value);
    round_quads(norm_.normed_dtype, value);
    if (write) own_.store(norm_.normed_dtype, norm_.normed, start, value);
  }

 private:
  const AddNorm& norm_;
  const int span_;
  const OwnColumns own_;
  float scale_[8];
};

}  // namespace jmo
