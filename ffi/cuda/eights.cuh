// Eight consecutive values in a thread's registers.
#pragma once

#include "cuda/quads.cuh"

namespace jmo {

struct Eight {
  float at[8];

  __device__ __forceinline__ static Eight of(const float* values) {
    Eight copy;
#pragma unroll
    for (int i = 0; i < 8; ++i) copy.at[i] = values[i];
    return copy;
  }

  __device__ __forceinline__ static Eight widened(DType dtype, uint4 halves) {
    Eight wide;
    widen(dtype, {halves.x, halves.y, halves.z, halves.w}, wide.at);
    return wide;
  }

  // `index` is a multiple of eight.
  __device__ __forceinline__ static Eight read(DType dtype, const void* array, size_t index) {
    if (dtype != DType::kFloat32) return widened(dtype, static_cast<const uint4*>(array)[index / 8]);
    Eight wide;
    read_quads(dtype, array, index, wide.at, 4);
    return wide;
  }

  __device__ __forceinline__ uint4 narrowed(DType dtype) const {
    return {narrow(dtype, at), narrow(dtype, at + 2), narrow(dtype, at + 4), narrow(dtype, at + 6)};
  }

  __device__ __forceinline__ void write(DType dtype, void* array, size_t index) const {
    if (dtype == DType::kFloat32) {
      write_quad(dtype, array, index, at), write_quad(dtype, array, index + 4, at + 4);
    } else {
      static_cast<uint4*>(array)[index / 8] = narrowed(dtype);
    }
  }

  __device__ __forceinline__ float dot(const Eight& other) const {
    float sum = 0;
#pragma unroll
    for (int i = 0; i < 8; ++i) sum = fmaf(at[i], other.at[i], sum);
    return sum;
  }
};

}  // namespace jmo
