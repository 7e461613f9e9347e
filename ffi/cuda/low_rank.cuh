// An adapter's two products. Their sums have one order, whatever the kernel, the shape of its blocks or the batch.
#pragma once

#include "cuda/blank.h"
#include "cuda/low_rank.h"
#include "cuda/quads.cuh"

namespace jmo {

// Computes kRanksPerBlock of one token's values of `inner`. The whole block calls it, and the warps along threadIdx.y
// share the columns in spans of 256. `read` is as for multiply_token, and `partial` is shared memory with
// kRanksPerBlock floats for each span.
template <class Read>
__device__ __forceinline__ void multiply_down(const LowRank& adapter, int columns, int token, int block, float* partial,
                                              Read read) {
  constexpr int kRanks = LowRank::kRanksPerBlock;
  const int spans = (columns + kCellColumns - 1) / kCellColumns, first = block * kRanks;
#pragma unroll 1
  for (int span = threadIdx.y;; span += blockDim.y) {
    float weight[kRanks][8], x[8];
#pragma unroll
    for (int r = 0; r < kRanks; ++r)
      read_quads(DType::kFloat32, adapter.down, (first + r) * columns + column_in_span(span, columns), weight[r]);
    read(span, x);
#pragma unroll
    for (int r = 0; r < kRanks; ++r) {
      float sum = 0;
#pragma unroll
      for (int i = 0; i < 8; ++i) sum = fmaf(x[i], weight[r][i], sum);
      sum = warp_sum(span * kCellColumns + own_column() < columns ? sum : 0);
      if (lane() == 0 && threadIdx.z == 0 && span < spans) partial[span * kRanks + r] = sum;
    }
    if (span + int(blockDim.y) >= spans) break;
  }
  __syncthreads();
  if (thread_index() >= kRanks) return;
  float sum = 0;
#pragma unroll 8
  for (int span = 0; span < spans; ++span) sum += partial[span * kRanks + threadIdx.x];
  fill_blank(adapter.inner + token * adapter.rank + first + threadIdx.x, sum);
}

__device__ __forceinline__ void prefetch_up(const LowRank& adapter, int row) {
  constexpr int kSectorFloats = 8;
#pragma unroll 1
  for (int at = 0; at < adapter.rank; at += kSectorFloats) prefetch_to_l2(adapter.up + row * adapter.rank + at);
}

// The term of this thread's row. A whole warp calls it, for one token.
__device__ __forceinline__ float multiply_up(const LowRank& adapter, int token, int row) {
  constexpr int kStep = LowRank::kRankStep;
  float sum = 0;
#pragma unroll 1
  for (int first = 0; first < adapter.rank; first += kStep) {
    float weight[kStep / 8][8];
#pragma unroll
    for (int i = 0; i < kStep / 8; ++i)
      read_quads(DType::kFloat32, adapter.up, row * adapter.rank + first + 8 * i, weight[i], 4);
    // Every block spins on the same cache line, so a warp loads each value once and shares it by shuffles.
    const float own = await_blank(adapter.inner + token * adapter.rank + first + lane() % kStep);
#pragma unroll
    for (int i = 0; i < kStep; ++i) sum = fmaf(__shfl_sync(~0u, own, i), weight[i / 8][i % 8], sum);
  }
  return sum;
}

}  // namespace jmo
