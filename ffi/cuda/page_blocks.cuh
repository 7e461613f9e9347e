// The int8 KV cache's Hadamard transform and quantization, on values in a warp's registers. A block here is kPageBlock
// columns that share a scale. `rotate` in ops/pages.py is the reference.
#pragma once

#include "cuda/attention.h"
#include "cuda/eights.cuh"

namespace jmo {

constexpr float kRotationScale = 0.125f;  // one over the root of kPageBlock

// One round of the Hadamard transform, between lanes `distance` apart.
__device__ __forceinline__ float mix_lanes(float own, int distance) {
  const float other = __shfl_xor_sync(~0u, own, distance);
  return lane() & distance ? other - own : own + other;
}

__device__ __forceinline__ void mix(float& low, float& high) {
  const float sum = low + high;
  high = low - high, low = sum;
}

// One block across a whole warp: lane i has columns i and i + 32.
struct WarpBlock {
  float low, high;

  __device__ __forceinline__ void rotate() {
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2)
      low = mix_lanes(low, distance), high = mix_lanes(high, distance);
    mix(low, high);
    low *= kRotationScale, high *= kRotationScale;
  }

  __device__ __forceinline__ void write(DType dtype, void* array, size_t first) const {
    write_rounded(dtype, array, first + lane(), low), write_rounded(dtype, array, first + lane() + 32, high);
  }

  __device__ __forceinline__ void store(const Int8Row& row, int block) const {
    const PageScale scale(__reduce_max_sync(~0u, max(magnitude(low), magnitude(high))));
    int8_t* const codes = row.codes + block * kPageBlock + lane();
    codes[0] = scale.code(low), codes[32] = scale.code(high);
    if (lane() == 0) row.scales[block] = scale.bits;
  }
};

// Four blocks in a whole warp: each lane has eight consecutive columns.
__device__ __forceinline__ void rotate_blocks(Eight& own) {
#pragma unroll
  for (int distance = 1; distance < 8; distance *= 2) {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      if (!(i & distance)) mix(own.at[i], own.at[i | distance]);
    }
  }
#pragma unroll
  for (int i = 0; i < 8; ++i) own.at[i] = mix_lanes(mix_lanes(mix_lanes(own.at[i], 1), 2), 4) * kRotationScale;
}

// `column` is this lane's first.
__device__ __forceinline__ void store_blocks(const Eight& own, const Int8Row& row, int column) {
  int32_t largest = 0;
#pragma unroll
  for (int i = 0; i < 8; ++i) largest = max(largest, magnitude(own.at[i]));
#pragma unroll
  for (int distance = 1; distance < 8; distance *= 2) largest = max(largest, __shfl_xor_sync(~0u, largest, distance));
  const PageScale scale(largest);
  uint32_t words[2] = {};
#pragma unroll
  for (int i = 0; i < 8; ++i) words[i / 4] |= uint32_t(uint8_t(scale.code(own.at[i]))) << i % 4 * 8;
  *reinterpret_cast<uint2*>(row.codes + column) = {words[0], words[1]};
  if (column % kPageBlock == 0) row.scales[column / kPageBlock] = scale.bits;
}

}  // namespace jmo
