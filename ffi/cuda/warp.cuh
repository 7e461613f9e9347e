// Reductions over a warp or a block. Every thread gets the result.
#pragma once

namespace jmo {

__device__ __forceinline__ unsigned lane() { return threadIdx.x % 32; }

__device__ __forceinline__ float warp_sum(float value) {
#pragma unroll
  for (int half = 16; half; half /= 2) value += __shfl_xor_sync(~0u, value, half);
  return value;
}

__device__ __forceinline__ float warp_max(float value) {
#pragma unroll
  for (int half = 16; half; half /= 2) value = fmaxf(value, __shfl_xor_sync(~0u, value, half));
  return value;
}

// Over a block of whole warps, of which this is number `warp`. Warps that share a number must hold the same values.
// A kernel may call it once.
__device__ __forceinline__ float block_sum(float value, unsigned warp, unsigned warps) {
  __shared__ float partial[32];
  value = warp_sum(value);
  if (lane() == 0) partial[warp] = value;
  __syncthreads();
  return warp_sum(lane() < warps ? partial[lane()] : 0);
}

// The same for several values, over a block of one dimension. A kernel may call it again.
template <int kCount>
__device__ __forceinline__ void block_sums(float (&values)[kCount]) {
  __shared__ float partial[kCount][32];
#pragma unroll
  for (int i = 0; i < kCount; ++i) values[i] = warp_sum(values[i]);
  __syncthreads();
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    if (lane() == 0) partial[i][threadIdx.x / 32] = values[i];
  }
  __syncthreads();
#pragma unroll
  for (int i = 0; i < kCount; ++i) values[i] = warp_sum(lane() < blockDim.x / 32 ? partial[i][lane()] : 0);
}

}  // namespace jmo
