// Dot products in the order of core/arithmetic.h. Fragment neighbouring threads share a row: each keeps eight of the
// sums.
#pragma once

#include "core/record.h"

namespace jmo {

constexpr int kThreadsPerRow = 8;

// Fragment consecutive weights, as they lie in memory.
template <Format kFormat>
struct Fragment {
  static constexpr int kBits = encoding(kFormat).bits, kWords = kBits / 4;
  uint32_t word[kWords];
  float scale;

  // Weights are read once, so they should not push x out of the caches.
  __device__ __forceinline__ void load(Row row, int column) {
    const char* from = row.codes_at<kFormat>(column);
    if constexpr (kWords == 1) {
      asm volatile("ld.global.cs.L2::128B.u32 %0, [%1];" : "=r"(word[0]) : "l"(from));
    } else if constexpr (kWords == 2) {
      asm volatile("ld.global.cs.L2::128B.v2.u32 {%0, %1}, [%2];" : "=r"(word[0]), "=r"(word[1]) : "l"(from));
    } else {
#pragma unroll
      for (int w = 0; w < kWords; w += 4) {
        asm volatile("ld.global.cs.v4.u32 {%0, %1, %2, %3}, [%4];"
                     : "=r"(word[w]), "=r"(word[w + 1]), "=r"(word[w + 2]), "=r"(word[w + 3])
                     : "l"(from + 4 * w));
      }
    }
    scale = row.scale<kFormat>(row.block<kFormat>(column));
  }

  __device__ __forceinline__ float operator[](int j) const {
    const uint32_t all = word[j * kBits / 32], code = all >> j * kBits % 32;
    if (kFormat == Format::kFloat32) return from_bits(all);
    if (kFormat == Format::kBFloat16) return from_bits(j % 2 ? all & 0xffff0000 : all << 16);
    if (kFormat == Format::kFloat16) return from_float16(code);
    return code_value<kFormat>(code) * scale;
  }
};

// Returns the dot product to all eight threads. The first three steps each trade half of a thread's sums.
__device__ __forceinline__ float fold(float (&sum)[8]) {
#pragma unroll
  for (int half = 4; half; half /= 2) {
    const bool upper = threadIdx.x & half;
#pragma unroll
    for (int j = 0; j < half; ++j) {
      const float kept = upper ? sum[j + half] : sum[j], given = upper ? sum[j] : sum[j + half];
      sum[j] = kept + __shfl_xor_sync(~0u, given, half);
    }
  }
#pragma unroll
  for (int half = 4; half; half /= 2) sum[0] += __shfl_xor_sync(~0u, sum[0], half);
  return sum[0];
}

// out[t][r] = row[r] times x[t], for two rows and t < tokens <= kTokens. Whole warps call it together.
// `before_x` runs once the first weights are on their way and before x is read.
template <Format kFormat, int kTokens, class Hook>
__device__ __forceinline__ void dot(const Row (&row)[2], int columns, const float* const (&x)[kTokens], int tokens,
                                    float (&out)[kTokens][2], Hook before_x) {
  constexpr int kInFlight = (kTokens == 1 ? 8 : 4) / (kFormat == Format::kFloat32 ? 2 : 1);
  const int mine = threadIdx.x % kThreadsPerRow * 8;
  float sum[kTokens][2][8] = {};
  for (int k = 0; k < columns; k += kInFlight * kSums) {
    Fragment<kFormat> weight[kInFlight][2];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      // Past the end, the last weights are loaded again: a branch here would keep the loads apart.
      const int column = min(k + i * kSums, columns - kSums) + mine;
      weight[i][0].load(row[0], column), weight[i][1].load(row[1], column);
    }
    if (k == 0) before_x();
    const auto step = [&](int i, int t) {
      const float4* from = reinterpret_cast<const float4*>(x[t] + k + i * kSums + mine);
      const float4 low = from[0], high = from[1];
      const float value[8] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
#pragma unroll
      for (int j = 0; j < 16; ++j)
        sum[t][j / 8][j % 8] = fmaf(weight[i][j / 8][j % 8], value[j % 8], sum[t][j / 8][j % 8]);
    };
#pragma unroll
    for (int t = 0; t < kTokens; ++t) {
      if (t > 0 && t >= tokens) break;
      if (k + kInFlight * kSums <= columns) {
#pragma unroll
        for (int i = 0; i < kInFlight; ++i) step(i, t);
      } else {
#pragma unroll
        for (int i = 0; i < kInFlight; ++i) {
          if (k + i * kSums < columns) step(i, t);
        }
      }
    }
  }
#pragma unroll
  for (int t = 0; t < kTokens; ++t) {
    if (t == 0 || t < tokens) out[t][0] = fold(sum[t][0]), out[t][1] = fold(sum[t][1]);
  }
}

}  // namespace jmo
