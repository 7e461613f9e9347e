// The last step of an expert call: the weighted sum of each token's experts, in the router's order. blockIdx.x is the
// row of y, and blockIdx.y a run of 4 * kCombineThreads columns.
#pragma once

#include "formats/record.h"
#include "protocol/call.h"

namespace jmo {

constexpr int kCombineThreads = 128;

inline dim3 combine_grid(const Shape& shape, const Call& call) {
  return dim3(call.y_rows(), (shape.padded_hidden() / 4 + kCombineThreads - 1) / kCombineThreads);
}

// The routes and weights of kCount choices of this block's row, from rank `first` on.
struct Terms {
  static constexpr int kCount = 12;  // No family chooses more, so one round of loads serves them all.
  Route route[kCount];
  float weight[kCount];

  __device__ __forceinline__ Terms(const Call& call, int first) {
    const int count = call.choices_per_row(), start = blockIdx.x * count;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      route[i] = first + i < count ? call.routes[start + first + i] : Route::kNone;
      weight[i] = call.weight(start + min(first + i, count - 1));
    }
  }
};

// Each thread sums four columns. `terms` are the row's first. `cpu_y` holds the results of Route::kCpu, and may be in
// host memory.
__device__ __forceinline__ void combine(const Shape& shape, const Call& call, Terms terms, const float* y,
                                        const float* cpu_y, bool failed) {
  const int row = blockIdx.x, choices = call.choices_per_row(),
            column = 4 * (blockIdx.y * kCombineThreads + threadIdx.x);
  if (column >= shape.hidden) return;
  float sum[4] = {};
  for (int first = 0; first < choices && !failed; first += Terms::kCount) {
    if (first) terms = Terms(call, first);
    // Every load is made, wanted or not. Otherwise the compiler waits for each before it starts the next.
    float4 value[Terms::kCount];
#pragma unroll
    for (int i = 0; i < Terms::kCount; ++i) {
      const size_t at = size_t(row * choices + min(first + i, choices - 1)) * shape.padded_hidden() + column;
      value[i] = __ldcv(reinterpret_cast<const float4*>((terms.route[i] == Route::kCpu ? cpu_y : y) + at));
    }
#pragma unroll
    for (int i = 0; i < Terms::kCount; ++i) {
      if (!is_computed(terms.route[i])) continue;
      const float weight = terms.weight[i];
      sum[0] = fmaf(weight, value[i].x, sum[0]), sum[1] = fmaf(weight, value[i].y, sum[1]);
      sum[2] = fmaf(weight, value[i].z, sum[2]), sum[3] = fmaf(weight, value[i].w, sum[3]);
    }
  }
#pragma unroll
  for (int j = 0; j < 4; ++j) {
    if (column + j >= shape.hidden) break;
    write_rounded(call.y_dtype, call.y, int64_t(row) * shape.hidden + column + j, failed ? from_bits(kPoison) : sum[j]);
  }
}

}  // namespace jmo
