// What the attention kernels share: splits, tiles in shared memory, and a warp's running sums.
#pragma once

#include <algorithm>

#include "cuda/attention.h"
#include "cuda/mma.cuh"
#include "cuda/warp.cuh"

namespace jmo {

constexpr float kLog2E = 1.44269504f;
constexpr float kNoPeak = -1e30f;  // Finite, since a query may see nothing in a tile.

// Each sequence's pages are cut into splits by its own length, so its bits do not depend on the batch.
struct Splits {
  int first_page, pages_each, used;

  __device__ Splits(const Attention& a, int start, int count) : first_page(a.first_visible(start) / kPageTokens) {
    const int pages = count ? (start + count - 1) / kPageTokens - first_page + 1 : 0;
    pages_each = max((pages + a.splits - 1) / a.splits, 1);
    used = (pages + pages_each - 1) / pages_each;
  }
};

// What a query's weighted sums are multiplied by. `peak` is in powers of two.
__device__ __forceinline__ float normalizer(const Attention& a, size_t row, float peak, float total) {
  if (total == 0) return 0;
  return 1 / (a.sinks ? total + exp2f(a.sinks[row % a.heads] * kLog2E - peak) : total);
}

__device__ __forceinline__ float gate_at(const Attention& a, size_t at) { return a.gates ? a.gates[at] : 0; }

__device__ __forceinline__ void write_output(const Attention& a, size_t at, float value, float gate) {
  write_rounded(a.output_dtype, a.output, at, a.gates ? __fdividef(value, 1 + __expf(-gate)) : value);
}

// A matrix of 16-bit floats in shared memory. Each row's 16-byte chunks are swizzled, so that ldmatrix has no
// conflicts.
template <int kRows, int kColumns>
struct SharedTile {
  static constexpr int kChunks = kColumns / 8;
  uint4 chunk[kRows * kChunks];

  __device__ __forceinline__ uint4* at(int row, int index) { return &chunk[row * kChunks + (index ^ (row & 7))]; }

  // Rows outside [first, end) become zeros: what a reused page holds there may be NaN, which no weight of zero hides.
  template <int kThreads, class Source>
  __device__ __forceinline__ void load(int first, int end, Source source) {
#pragma unroll 8
    for (int i = 0; i < kRows * kChunks / kThreads; ++i) {
      const int row = (i * kThreads + threadIdx.x) / kChunks, index = (i * kThreads + threadIdx.x) % kChunks;
      copy_async(at(row, index), source(row) + 16 * index, row >= first && row < end);
    }
  }

  // This thread's share of one row, which kSharing neighbouring threads load.
  template <int kSharing>
  __device__ __forceinline__ void load_row(int row, const char* source, bool real) {
#pragma unroll 2
    for (int first = 0; first < kChunks; first += kSharing) {
      const int index = first + threadIdx.x % kSharing;
      if (kChunks % kSharing == 0 || index < kChunks) copy_async(at(row, index), source + 16 * index, real);
    }
  }
};

// In a large batch each block takes several splits, so that short contexts do not pay for thousands of idle blocks.
inline int blocks_for_splits(const Attention& a) { return std::clamp(2 * a.splits / a.sequences, 1, a.splits); }

// Each thread holds two queries' share of the weighted sums of values, in the layout of mma's result.
template <DType kType, int kValueSize>
struct WarpSums {
  float sum[kValueSize / 8][4] = {}, peak[2] = {kNoPeak, kNoPeak};
  float total[2] = {};  // The four threads that share a query each have a part.

  // Moves one query's sums on to a peak that is no lower.
  __device__ __forceinline__ void raise_peak(int half, float next) {
    const float kept = exp2f(peak[half] - next);
    peak[half] = next;
    total[half] *= kept;
#pragma unroll
    for (int i = 0; i < kValueSize / 4; ++i) sum[i / 2][2 * half + i % 2] *= kept;
  }

  // Adds 16 of a tile's rows, from `first`, by these weights. It takes kValueSize of their columns, from `offset`.
  template <class Values>
  __device__ __forceinline__ void add(uint4 weights, Values& values, int first, int offset = 0) {
#pragma unroll
    for (int n = 0; n < kValueSize / 16; ++n) {
      const uint4 value = load_matrices<true>(values.at(first + lane() % 16, offset / 8 + 2 * n + lane() / 16));
      mma<kType>(sum[2 * n], weights.x, weights.y, weights.z, weights.w, value.x, value.y);
      mma<kType>(sum[2 * n + 1], weights.x, weights.y, weights.z, weights.w, value.z, value.w);
    }
  }

  // Writes one query's output or, if there are splits, its part for the merge.
  __device__ __forceinline__ void write(const Attention& a, int half, bool wanted, size_t row, int split, int offset) {
    float all = total[half] + __shfl_xor_sync(~0u, total[half], 1);
    all += __shfl_xor_sync(~0u, all, 2);
    if (!wanted) return;
    const int column = offset + threadIdx.x % 4 * 2;
    if (__builtin_expect(a.splits == 1, 0)) {
      const float factor = normalizer(a, row, peak[half], all);
#pragma unroll
      for (int i = 0; i < kValueSize / 4; ++i) {
        const size_t at = row * a.value_size + column + i / 2 * 8 + i % 2;
        write_output(a, at, sum[i / 2][2 * half + i % 2] * factor, gate_at(a, at));
      }
      return;
    }
    float* part = a.partial + (row * a.splits + split) * (a.value_size + 2);
#pragma unroll
    for (int n = 0; n < kValueSize / 8; ++n)
      *reinterpret_cast<float2*>(part + column + n * 8) = {sum[n][2 * half], sum[n][2 * half + 1]};
    if (column == 0) *reinterpret_cast<float2*>(part + a.value_size) = {peak[half], all};
  }
};

}  // namespace jmo
