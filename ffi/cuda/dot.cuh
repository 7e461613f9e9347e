// Dot products in the order of core/arithmetic.h. Fragment neighbouring threads share a row: each keeps eight of the
// sums.
#pragma once

#include "core/record.h"

namespace jmo {

constexpr int kThreadsPerRow = 8, kDotThreads = 128;  // in a block that calls dot()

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
    if (kFormat == Format::kInt4) return int4_weight(j);
    return code_value<kFormat>(code) * scale;
  }

  // The same value in two instructions. The code stays in one of three places of a mantissa, under the exponent that
  // makes it count in ones, and one fused multiply-add scales it and takes the rest away. Both products are exact.
  __device__ __forceinline__ float int4_weight(int j) const {
    const uint32_t moved = j < 2 ? word[0] << 8 : j < 5 ? word[0] : word[0] >> 12;
    const int place = 8 + 4 * (j < 2 ? j : (j - 2) % 3);
    uint32_t bits;  // (moved & mask) ^ constant, which the compiler would split in two
    asm("lop3.b32 %0, %1, %2, %3, 0x6a;"
        : "=r"(bits)
        : "r"(moved), "r"(0xfu << place), "r"((150u - place) << 23 | 8u << place));
    return fmaf(from_bits(bits), scale, -float((1 << (23 - place)) + 8) * scale);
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

JMO_SHARED constexpr bool is_staged(Format format) { return encoding(format).bits == 4; }

// Reads the weights of two rows a round at a time, each thread its own eight columns of every kSums.
template <Format kFormat, int kTokens, bool kStaged = is_staged(kFormat)>
class RowReader {
 public:
  static constexpr int kSteps = (kTokens == 1 ? 8 : 4) / (kFormat == Format::kFloat32 ? 2 : 1);

  __device__ __forceinline__ RowReader(const Row (&row)[2], int columns) : row_{row[0], row[1]}, columns_(columns) {}

  __device__ __forceinline__ void start_round(int k) {
#pragma unroll
    for (int i = 0; i < kSteps; ++i) {
      // Past the end, the last weights are loaded again: a branch here would keep the loads apart.
      const int column = min(k + i * kSums, columns_ - kSums) + threadIdx.x % kThreadsPerRow * 8;
      weight_[i][0].load(row_[0], column), weight_[i][1].load(row_[1], column);
    }
  }
  __device__ __forceinline__ Fragment<kFormat> at(int step, int r) const { return weight_[step][r]; }

 private:
  const Row row_[2];
  const int columns_;
  Fragment<kFormat> weight_[kSteps][2];
};

// A round of one row of 4-bit weights. The padding puts a warp's four rows in different banks.
struct alignas(16) StagedRow {
  uint32_t codes[8][kThreadsPerRow];
  float scales[2][8];  // of the first and of the second half of each step
  uint32_t padding[8];
};

__device__ __forceinline__ StagedRow& staged_row(int r) {
  __shared__ StagedRow rows[2][kDotThreads / kThreadsPerRow];
  return rows[r][threadIdx.x / kThreadsPerRow];
}

// Eight 4-bit weights are too few bytes for a load. So a row's threads load whole lines, a round ahead, and hand the
// weights to each other through shared memory.
template <Format kFormat, int kTokens>
class RowReader<kFormat, kTokens, true> {
 public:
  static constexpr int kSteps = 8;

  __device__ __forceinline__ RowReader(const Row (&row)[2], int columns) : row_{row[0], row[1]}, columns_(columns) {
    load(0);
  }

  __device__ __forceinline__ void start_round(int k) {
    const int mine = threadIdx.x % kThreadsPerRow;
    __syncwarp();
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int block = i % 2 * kThreadsPerRow + mine;
      reinterpret_cast<uint4*>(staged_row(i / 2).codes)[block] = codes_[i];
      staged_row(i / 2).scales[block % 2][block / 2] = scales_[i];
    }
    __syncwarp();
    if (k + kSteps * kSums < columns_) load(k + kSteps * kSums);
  }
  __device__ __forceinline__ Fragment<kFormat> at(int step, int r) const {
    const int mine = threadIdx.x % kThreadsPerRow;
    return {{staged_row(r).codes[step][mine]}, staged_row(r).scales[mine / 4][step]};
  }

 private:
  static constexpr int kBlock = 32;
  static_assert(encoding(kFormat).block_columns == kBlock);

  __device__ __forceinline__ void load(int k) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int column =
          min(k + (i % 2 * kThreadsPerRow + int(threadIdx.x % kThreadsPerRow)) * kBlock, columns_ - kBlock);
      codes_[i] = __ldcs(reinterpret_cast<const uint4*>(row_[i / 2].template codes_at<kFormat>(column)));
      scales_[i] = row_[i / 2].template scale<kFormat>(column / kBlock);
    }
  }

  const Row row_[2];
  const int columns_;
  uint4 codes_[4];
  float scales_[4];
};

// out[t][r] = row[r] times x[t], for two rows and t < tokens <= kTokens. Whole warps call it together.
// `before_x` runs once the first weights are on their way and before x is read.
template <Format kFormat, int kTokens, class Hook>
__device__ __forceinline__ void dot(const Row (&row)[2], int columns, const float* const (&x)[kTokens], int tokens,
                                    float (&out)[kTokens][2], Hook before_x) {
  RowReader<kFormat, kTokens> reader(row, columns);
  constexpr int kSteps = reader.kSteps;
  const int mine = threadIdx.x % kThreadsPerRow * 8;
  float sum[kTokens][2][8] = {};
  for (int k = 0; k < columns; k += kSteps * kSums) {
    reader.start_round(k);
    if (k == 0) before_x();
    const auto step = [&](int i) {
      const Fragment<kFormat> weight[2] = {reader.at(i, 0), reader.at(i, 1)};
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
