// What the attention kernels share: splits, tiles in shared memory, and a warp's online softmax on the tensor cores.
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
#pragma unroll
    for (int first = 0; first < kChunks; first += kSharing) {
      const int index = first + threadIdx.x % kSharing;
      if (kChunks % kSharing == 0 || index < kChunks) copy_async(at(row, index), source + 16 * index, real);
    }
  }
};

// In a large batch each block takes several splits, so that short contexts do not pay for thousands of idle blocks.
inline int blocks_for_splits(const Attention& a) { return std::clamp(2 * a.splits / a.sequences, 1, a.splits); }

// Each thread holds two queries' share of the scores and the sums, in the layout of mma's result.
template <DType kType, int kKeySize, int kValueSize, int kKeys>
struct WarpSoftmax {
  float score[kKeys / 8][4], sum[kValueSize / 8][4] = {}, peak[2] = {kNoPeak, kNoPeak}, total[2] = {};

  template <class Queries>
  __device__ __forceinline__ void multiply_keys(Queries& queries, SharedTile<kKeys, kKeySize>& keys) {
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
#pragma unroll
    for (int i = 0; i < kKeys / 2; ++i) score[i / 4][i % 4] = 0;
#pragma unroll
    for (int k = 0; k < kKeySize / 16; ++k) {
      const uint4 q = load_matrices(queries.at(warp * 16 + lane % 16, 2 * k + lane / 16));
#pragma unroll
      for (int n = 0; n < kKeys / 16; ++n) {
        const uint4 key = load_matrices(keys.at(n * 16 + lane % 8 + lane / 16 * 8, 2 * k + lane / 8 % 2));
        mma<kType>(score[2 * n], q.x, q.y, q.z, q.w, key.x, key.y);
        mma<kType>(score[2 * n + 1], q.x, q.y, q.z, q.w, key.z, key.w);
      }
    }
  }

  // Turns one query's scores into weights. It sees the tile's keys from `first` to `last`.
  __device__ __forceinline__ void weigh(int half, int first, int last, float scale) {
    float next = peak[half];
#pragma unroll
    for (int i = 0; i < kKeys / 4; ++i) {
      const int key = i / 2 * 8 + threadIdx.x % 4 * 2 + i % 2;
      float& value = score[i / 2][2 * half + i % 2];
      value = key >= first && key <= last ? value * scale : -INFINITY;
      next = fmaxf(next, value);
    }
    next = fmaxf(next, __shfl_xor_sync(~0u, next, 1));
    next = fmaxf(next, __shfl_xor_sync(~0u, next, 2));
    const float kept = exp2f(peak[half] - next);
    peak[half] = next;
    total[half] *= kept;
#pragma unroll
    for (int i = 0; i < kKeys / 4; ++i) {
      float& value = score[i / 2][2 * half + i % 2];
      value = exp2f(value - next);
      total[half] += value;
    }
#pragma unroll
    for (int i = 0; i < kValueSize / 4; ++i) sum[i / 2][2 * half + i % 2] *= kept;
  }

  // Takes kValueSize of the tile's columns, from `offset`.
  template <class Values>
  __device__ __forceinline__ void multiply_values(Values& values, int offset = 0) {
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int k = 0; k < kKeys / 16; ++k) {
      const float *left = score[2 * k], *right = score[2 * k + 1];
      const uint4 p = {pack<kType>(left[0], left[1]), pack<kType>(left[2], left[3]), pack<kType>(right[0], right[1]),
                       pack<kType>(right[2], right[3])};
#pragma unroll
      for (int n = 0; n < kValueSize / 16; ++n) {
        const uint4 value = load_matrices<true>(values.at(k * 16 + lane % 16, offset / 8 + 2 * n + lane / 16));
        mma<kType>(sum[2 * n], p.x, p.y, p.z, p.w, value.x, value.y);
        mma<kType>(sum[2 * n + 1], p.x, p.y, p.z, p.w, value.z, value.w);
      }
    }
  }

  // Writes one query's output or, if there are splits, its part for the merge.
  __device__ __forceinline__ void write(const Attention& a, int half, bool wanted, size_t row, int split, int offset) {
    float all = total[half] + __shfl_xor_sync(~0u, total[half], 1);
    all += __shfl_xor_sync(~0u, all, 2);
    if (!wanted) return;
    const int column = offset + threadIdx.x % 4 * 2;
    if (a.splits == 1) {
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
