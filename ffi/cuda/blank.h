// Floats that one block of a kernel hands to the other blocks. Each is its own ready flag: it holds kBlank until it is
// written, and a reader spins until it holds anything else.
#pragma once

#include <cstdint>

#include "cuda/device.h"

namespace jmo {

constexpr uint32_t kBlank = ~0u;  // a NaN

// Fills memory with kBlank. The next kernel on the stream must not start early.
void launch_blank(void* memory, size_t bytes, cudaStream_t stream);

#ifdef __CUDACC__

// Pairs with the load in await_blank. Nothing else is published with the value, so neither needs a fence. A NaN with
// the bits of kBlank is stored as another NaN.
__device__ __forceinline__ void fill_blank(float* place, float value) {
  const uint32_t bits = min(__float_as_uint(value), kBlank - 1);
  asm volatile("st.relaxed.gpu.global.u32 [%0], %1;" : : "l"(place), "r"(bits) : "memory");
}

// A whole warp calls it. It gives up after about a second, and then returns NaN.
__device__ __forceinline__ float await_blank(const float* place) {
  constexpr int kMostLooks = 1 << 22;
  uint32_t bits;
  int looks = 0;
  do {
    asm volatile("ld.relaxed.gpu.global.u32 %0, [%1];" : "=r"(bits) : "l"(place) : "memory");
  } while (__any_sync(~0u, bits == kBlank) && ++looks < kMostLooks);
  return __uint_as_float(bits);
}

#endif

}  // namespace jmo
