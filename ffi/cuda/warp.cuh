// Reductions over the 32 threads of a warp. Every thread gets the result.
#pragma once

namespace jmo {

__device__ __forceinline__ float warp_sum(float value) {
#pragma unroll
  for (int half = 16; half; half /= 2) value += __shfl_xor_sync(~0u, value, half);
  return value;
}

}  // namespace jmo
