// Dot products with plain rows, in the order of base/arithmetic.h. Eight neighbouring threads share a row: each keeps
// eight of the sums.
#pragma once

#include "formats/record.h"

namespace jmo {

constexpr int kThreadsPerRow = 8, kDotThreads = 128;  // in a block that calls dot()

// Eight consecutive weights, as they lie in memory.
template <DType kType>
struct Fragment {
  static constexpr int kWords = 2 * size_of(kType);
  uint32_t word[kWords];

  // Weights are read once, so they should not push x out of the caches.
  __device__ __forceinline__ void load(const char* row, int column) {
#pragma unroll
    for (int w = 0; w < kWords; w += 4) {
      asm volatile("ld.global.cs.v4.u32 {%0, %1, %2, %3}, [%4];"
                   : "=r"(word[w]), "=r"(word[w + 1]), "=r"(word[w + 2]), "=r"(word[w + 3])
                   : "l"(row + size_t(column) * size_of(kType) + 4 * w));
    }
  }

  __device__ __forceinline__ float operator[](int j) const {
    if (kType == DType::kFloat32) return from_bits(word[j % kWords]);
    const uint32_t pair = word[j / 2];
    if (kType == DType::kBFloat16) return from_bits(j % 2 ? pair & 0xffff0000 : pair << 16);
    return from_float16(pair >> j % 2 * 16);
  }
};

// Adds up a row's 64 sums in the order of base/arithmetic.h, and returns the dot product to all eight threads. In each
// of the first three steps, a thread trades half of its sums with another.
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
template <DType kType, int kTokens, class Hook>
__device__ __forceinline__ void dot(const char* const (&row)[2], int columns, const float* const (&x)[kTokens],
                                    int tokens, float (&out)[kTokens][2], Hook before_x) {
  constexpr int kSteps = (kTokens == 1 ? 8 : 4) / (kType == DType::kFloat32 ? 2 : 1);
  const int mine = threadIdx.x % kThreadsPerRow * 8;
  float sum[kTokens][2][8] = {};
  for (int k = 0; k < columns; k += kSteps * kSums) {
    Fragment<kType> weights[kSteps][2];
#pragma unroll
    for (int i = 0; i < kSteps; ++i) {
      // Past the row's end, the last weights are loaded again and ignored. A branch would stop the loads from being
      // issued together.
      const int column = min(k + i * kSums, columns - kSums) + mine;
      weights[i][0].load(row[0], column), weights[i][1].load(row[1], column);
    }
    if (k == 0) before_x();
    const auto step = [&](int i) {
      const auto& weight = weights[i];
#pragma unroll
      for (int t = 0; t < kTokens; ++t) {
        if (t > 1 && t >= tokens) break;
        const float4* from = reinterpret_cast<const float4*>(x[t] + k + i * kSums + mine);
        const float4 low = from[0], high = from[1];
        const float value[8] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
#pragma unroll
        for (int j = 0; j < 16; ++j)
          sum[t][j / 8][j % 8] = fmaf(weight[j / 8][j % 8], value[j % 8], sum[t][j / 8][j % 8]);
      }
    };
    if (k + kSteps * kSums <= columns) {
#pragma unroll
      for (int i = 0; i < kSteps; ++i) step(i);
    } else {
#pragma unroll
      for (int i = 0; i < kSteps; ++i) {
        if (k + i * kSums < columns) step(i);
      }
    }
  }
#pragma unroll
  for (int t = 0; t < kTokens; ++t) {
    if (t == 0 || t < tokens) out[t][0] = fold(sum[t][0]), out[t][1] = fold(sum[t][1]);
  }
}

}  // namespace jmo
