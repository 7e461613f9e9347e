// Decodes a cell of formats/codebooks.h in shared memory.
//
// A warp's lookups fall in many lines, which the L1 cache serves one by one. That would be most of a decode kernel's
// time, so those kernels copy the codebook to shared memory.
#pragma once

#include "cuda/device.h"
#include "cuda/warp.cuh"
#include "formats/codebooks.h"

namespace jmo {

// prmt. Unlike __byte_perm it honours a selector's fourth bit, which fills the result's byte with the top bit of the
// byte that is picked.
__device__ __forceinline__ uint32_t permute(uint32_t low, uint32_t high, uint32_t selectors) {
  uint32_t bytes;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(bytes) : "r"(low), "r"(high), "r"(selectors));
  return bytes;
}

// CodebookCell::values, in fewer instructions. `copy` is the codebook in shared memory, or null.
template <Code kCode>
__device__ __forceinline__ uint32_t codebook_quad(const uint32_t* copy, const char* row, unsigned block,
                                                  unsigned quad) {
  using Layout = CodebookCell<kCode>;
  const unsigned line = Layout::kColumns == 4 ? 2 * block + quad / 4 : block;
  const unsigned byte = Layout::kColumns == 4 ? quad % 4 : quad / 2;
  // No high byte has its top bit set, so the selector 0xc gives zero.
  const uint32_t index = permute(Layout::template line<uint32_t>(row, line),
                                 Layout::template high_bytes<uint32_t>(row, line), 0xcc40 + 0x11 * byte);
  const uint32_t entry = copy ? copy[index] : __ldg(Layout::entries() + index),
                 flips = Layout::template flips<uint32_t>(row, block);
  if constexpr (Layout::kColumns == 4) {
    const uint32_t negative = permute(flips << (7 - Layout::sign_bit(quad)), 0, 0xba98);
    return ((Layout::kZeros - entry) & negative) | ((Layout::kZeros + entry) & ~negative);
  } else {
    constexpr uint64_t kValues = traits_of(kCode).table.eight(0);
    constexpr uint32_t kLow = uint32_t(kValues), kHigh = kValues >> 32;
    const uint32_t places = Layout::flipped_levels(entry, flips, byte);
    // These are columns 0, 4, 1 and 5 of the octet, and then 2, 6, 3 and 7.
    return permute(permute(kLow, kHigh, places), permute(kLow, kHigh, places >> 16), 0x6420 + 0x1111 * (quad % 2));
  }
}

// Starts to copy the codebook to shared memory. The warps with the same threadIdx.z share the work.
template <Code kCode>
__device__ __forceinline__ void start_codebook_copy(uint32_t* to) {
#pragma unroll 1
  for (int at = 4 * (threadIdx.y * 32 + lane()); at < CodebookCell<kCode>::kEntries; at += 4 * 32 * blockDim.y)
    copy_async(to + at, CodebookCell<kCode>::entries() + at, true);
}

}  // namespace jmo
