// Hopper's warpgroup products (wgmma), in which four warps multiply 64 rows by a matrix that they read from shared
// memory only once. Each warp has 16 rows, in the registers' layout of `mma`. Only code that is built for sm_90a may
// call these.
#pragma once

#include "cuda/mma.cuh"

namespace jmo {

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
constexpr bool kHasWarpgroups = true;
#else
constexpr bool kHasWarpgroups = false;
#endif

// Returns wgmma's descriptor of a panel. A panel is a matrix in shared memory with rows of 64 columns, aligned to 1,024
// bytes, with the 128-byte swizzle: the 16-byte chunk `c` of row `r` lies at `c ^ r % 8`. The descriptor holds its
// address, the bytes from one group of eight rows to the next (twice), and the swizzle mode.
__device__ __forceinline__ uint64_t describe_panel(const uint4* start) {
  constexpr uint64_t kEightRows = 1024 / 16;
  return uint32_t(__cvta_generic_to_shared(start)) >> 4 & 0x3fff | kEightRows << 16 | kEightRows << 32 | 1ull << 62;
}

// Makes a thread's writes to a panel visible to wgmma. Call it after the writes, and before the barrier that precedes
// the products.
__device__ __forceinline__ void publish_panels() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Keeps the compiler from moving uses of these registers across a fence or a wait.
template <int kCount>
__device__ __forceinline__ void pin(float (&sums)[kCount][4]) {
#pragma unroll
  for (int i = 0; i < 4 * kCount; ++i) asm volatile("" : "+f"(sums[i / 4][i % 4])::"memory");
}
__device__ __forceinline__ void pin(uint4& a) {
  asm volatile("" : "+r"(a.x), "+r"(a.y), "+r"(a.z), "+r"(a.w)::"memory");
}

// `start` starts products that write to `sums`. This returns when they have ended.
template <int kCount, class Start>
__device__ __forceinline__ void run_products(float (&sums)[kCount][4], Start start) {
  pin(sums);
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
  start();
  asm volatile("wgmma.commit_group.sync.aligned;\nwgmma.wait_group.sync.aligned 0;" ::: "memory");
  pin(sums);
}

#define JMO_SUMS(i) "+f"(sums[i][0]), "+f"(sums[i][1]), "+f"(sums[i][2]), "+f"(sums[i][3])
#define JMO_FOR_TYPE(product)                \
  if constexpr (kType == DType::kBFloat16) { \
    product("bf16");                         \
  } else {                                   \
    product("f16");                          \
  }

// Adds the products of `a` with 32 of a panel's rows, over the 16 columns at which `panel` points.
template <DType kType>
__device__ __forceinline__ void start_dots(float (*sums)[4], uint4 a, uint64_t panel) {
#define JMO_PRODUCT(type)                                                                                      \
  asm volatile("wgmma.mma_async.sync.aligned.m64n32k16.f32." type "." type                                     \
               " {%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15}, {%16,%17,%18,%19}, %20, 1, 1, 1, 0;" \
               : JMO_SUMS(0), JMO_SUMS(1), JMO_SUMS(2), JMO_SUMS(3)                                            \
               : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(panel))
  JMO_FOR_TYPE(JMO_PRODUCT)
#undef JMO_PRODUCT
}

// As start_dots, for all 64 of a panel's rows. With kSumsRows the panel is transposed instead: it adds 16 of the
// panel's rows, from the one at which `panel` points, weighted by `a`.
template <DType kType, bool kSumsRows>
__device__ __forceinline__ void start_panel_product(float (*sums)[4], uint4 a, uint64_t panel) {
#define JMO_PRODUCT(type)                                                                                   \
  asm volatile("wgmma.mma_async.sync.aligned.m64n64k16.f32." type "." type                                  \
               " {%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,%16,%17,%18,%19,%20,%21,%22,%23,"   \
               "%24,%25,%26,%27,%28,%29,%30,%31}, {%32,%33,%34,%35}, %36, 1, 1, 1, %37;"                    \
               : JMO_SUMS(0), JMO_SUMS(1), JMO_SUMS(2), JMO_SUMS(3), JMO_SUMS(4), JMO_SUMS(5), JMO_SUMS(6), \
                 JMO_SUMS(7)                                                                                \
               : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(panel), "n"(int(kSumsRows)))
  JMO_FOR_TYPE(JMO_PRODUCT)
#undef JMO_PRODUCT
}

#undef JMO_FOR_TYPE
#undef JMO_SUMS

}  // namespace jmo
