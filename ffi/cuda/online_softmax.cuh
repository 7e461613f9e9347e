// What the attention kernels share: splits, tiles in shared memory, and a warp's running sums.
//
// All use an online softmax, as FlashAttention does. For each query, `peak` is the highest score so far, `total` the
// sum of the weights relative to that peak, and `sum` the weighted sum of the values. Scores are multiplied by log2(e),
// so that a weight is an exp2.
#pragma once

#include <algorithm>

#include "cuda/attention.h"
#include "cuda/mma.cuh"
#include "cuda/warp.cuh"

namespace jmo {

constexpr float kLog2E = 1.44269504f;
constexpr float kNoPeak = -1e30f;  // Finite, since a query may see nothing in a tile.

// How a sequence's pages are cut into splits, which separate blocks attend to and a second kernel merges, as in
// Flash-Decoding. The cut depends only on the sequence's first visible page and its last. So its bits depend neither on
// the batch nor, in a prompt, on how many tokens its segment has.
struct Splits {
  static constexpr int kUnmerged = -1;

  int first_page, pages_each, used;
  bool merged;  // Otherwise the first split's blocks write the output.

  __device__ Splits(const Attention& a, int start, int count) : first_page(a.first_visible(start) / kPageTokens) {
    const int pages = count ? (start + count - 1) / kPageTokens - first_page + 1 : 0;
    const int most = a.tokens == 1 ? a.splits : min((max(pages, 1) - 1) / a.unsplit_pages + 1, a.splits);
    pages_each = max((pages + most - 1) / most, 1);
    used = (pages + pages_each - 1) / pages_each;
    merged = most > 1;
  }

  __device__ __forceinline__ int number(int split) const { return merged ? split : kUnmerged; }
};

// The factor that finishes a query's softmax: one over its total, which includes any attention sink.
__device__ __forceinline__ float normalizer(const Attention& a, size_t row, float peak, float total) {
  if (total == 0) return 0;
  return 1 / (a.sinks ? total + exp2f(a.sink_of(row) * kLog2E - peak) : total);
}

// Multiplies an output by the sigmoid or the softplus of its gate. Kernels unroll this, so it uses the fast intrinsics.
// Far below zero the softplus is taken as exp(gate), which log(1 + exp(gate)) would round away.
__device__ __forceinline__ float gated(const Attention& a, float value, float gate) {
  if (!a.softplus_gates) return __fdividef(value, 1 + __expf(-gate));
  return value * (gate > 20 ? gate : gate < -7 ? __expf(gate) : __logf(1 + __expf(gate)));
}

// Only heads of this size take biases, so that the other kernels stay as short as they can be.
constexpr int kBiasedSize = 128;

// This and write_outputs take two neighbouring columns. `at` is even.
__device__ __forceinline__ float2 gates_at(const Attention& a, size_t at) {
  return a.gates ? *reinterpret_cast<const float2*>(a.gates + at) : float2{};
}

__device__ __forceinline__ void write_outputs(const Attention& a, DType dtype, size_t at, float2 values, float2 gates) {
  if (a.gates) values = {gated(a, values.x, gates.x), gated(a, values.y, gates.y)};
  if (a.output_dtype == DType::kFloat32) {
    static_cast<float2*>(a.output)[at / 2] = values;
  } else {
    static_cast<uint32_t*>(a.output)[at / 2] = dtype == DType::kBFloat16 ? pack<DType::kBFloat16>(values.x, values.y)
                                                                         : pack<DType::kFloat16>(values.x, values.y);
  }
}

// Two neighbouring results of mma, as the first operand of another.
template <DType kType>
__device__ __forceinline__ uint4 as_operand(const float (&left)[4], const float (&right)[4]) {
  return {pack<kType>(left[0], left[1]), pack<kType>(left[2], left[3]), pack<kType>(right[0], right[1]),
          pack<kType>(right[2], right[3])};
}

// Converts eight int8 codes to 16-bit floats. `pair` holds two bfloat16 scales: the first is for an even `block`, and
// the second for an odd one.
template <DType kType>
__device__ __forceinline__ uint4 widen_codes(uint32_t low, uint32_t high, uint32_t pair, unsigned block) {
  // The float 32768 with code + 128 in its second byte equals 32768 + 128 + code. The fma takes that offset away again,
  // and both products are exact.
  const float scale = from_bits(block & 1 ? pair & 0xffff0000 : pair << 16), offset = -(32768.f + 128) * scale;
  const auto two = [&](uint32_t word, int first) {
    const auto one = [&](int byte) {
      return fmaf(from_bits(__byte_perm(word ^ 0x80808080, 0x47000000, 0x7404 | byte << 4)), scale, offset);
    };
    return pack<kType>(one(first), one(first + 1));
  };
  return {two(low, 0), two(low, 2), two(high, 0), two(high, 2)};
}

// A matrix of 16-bit floats in shared memory. Each row's 16-byte chunks are swizzled, so that ldmatrix has no
// conflicts.
template <int kRows, int kColumns>
struct SharedTile {
  static constexpr int kChunks = kColumns / 8;
  uint4 chunk[kRows * kChunks];

  __device__ __forceinline__ uint4* at(int row, int index) { return &chunk[row * kChunks + (index ^ (row & 7))]; }

  // Rows outside [first, end) become zeros. A reused page may hold NaN there, and zero times NaN is NaN.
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

  // Int8 rows are loaded in units of 16 codes. A unit widens to two chunks: its codes are copied to the first, and the
  // eight scales that include its own to the second. The thread that copied them then widens them in place. `code` is
  // the index of the unit's first code in a plane of kPlaneCodes.
  static constexpr int kUnits = kChunks / 2;

  template <int kPlaneCodes>
  __device__ __forceinline__ void load_unit(int row, int unit, const char* plane, unsigned code, bool real) {
    copy_async(at(row, 2 * unit), plane + (real ? code : 0), real);
    copy_async(at(row, 2 * unit + 1), plane + (real ? kPlaneCodes + code / (8 * kPageBlock) * 16 : 0), real);
  }

  template <DType kType>
  __device__ __forceinline__ void widen_unit(int row, int unit, unsigned code) {
    uint4 *const low = at(row, 2 * unit), *const high = at(row, 2 * unit + 1);
    const uint4 codes = *low, scales = *high;
    const unsigned index = code / kPageBlock;
    const uint32_t pair = index & 4 ? (index & 2 ? scales.w : scales.z) : (index & 2 ? scales.y : scales.x);
    *low = widen_codes<kType>(codes.x, codes.y, pair, index);
    *high = widen_codes<kType>(codes.z, codes.w, pair, index);
  }

  // Calls `body(row, unit)` for this thread's share of the tile.
  template <int kThreads, class Body>
  __device__ __forceinline__ static void each_unit(Body body) {
    static_assert(kRows * kUnits % kThreads == 0);
#pragma unroll 2
    for (int i = 0; i < kRows * kUnits / kThreads; ++i)
      body((i * kThreads + threadIdx.x) / kUnits, (i * kThreads + threadIdx.x) % kUnits);
  }

  // Calls `body(unit)` for its share of a row that kSharing neighbouring threads take.
  template <int kSharing, class Body>
  __device__ __forceinline__ static void each_unit_of_row(Body body) {
    static_assert(kUnits % kSharing == 0);
#pragma unroll 2
    for (int first = 0; first < kUnits; first += kSharing) body(first + threadIdx.x % kSharing);
  }
};

// As await_earlier_copies. With int8 pages, each thread widens what it copied before the others see it.
template <bool kInt8, class Widen>
__device__ __forceinline__ void await_tile(Widen widen) {
  if constexpr (kInt8) {
    asm volatile("cp.async.wait_group 1;" ::: "memory");
    widen();
    __syncthreads();
  } else {
    await_earlier_copies();
  }
}

// The blocks that share one sequence's splits. In a step of many sequences each block takes several splits in turn, so
// that short contexts do not pay for thousands of idle blocks.
inline int blocks_for_splits(const Attention& a) {
  return a.tokens > 1 ? a.splits : std::clamp(2 * a.splits / a.sequences, 1, a.splits);
}

// Each thread holds two queries' share of the weighted sums of values, in the layout of mma's result.
template <DType kType, int kValueSize>
struct WarpSums {
  float sum[kValueSize / 8][4] = {}, peak[2] = {kNoPeak, kNoPeak};
  float total[2] = {};  // The four threads that share a query each have a part.

  // Rescales one query's sums to a new peak, which is no lower than the old. `half` picks one of the thread's two
  // queries.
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

  // Writes one query's output or its part for the merge. `split` is from `Splits::number`.
  __device__ __forceinline__ void write(const Attention& a, int half, bool wanted, size_t row, int split, int offset) {
    float all = total[half] + __shfl_xor_sync(~0u, total[half], 1);
    all += __shfl_xor_sync(~0u, all, 2);
    if (!wanted) return;
    const int column = offset + threadIdx.x % 4 * 2;
    if (__builtin_expect(split == Splits::kUnmerged, 0)) {
      const float factor = normalizer(a, row, peak[half], all);
#pragma unroll
      for (int n = 0; n < kValueSize / 8; ++n) {
        const size_t at = row * a.value_size + column + n * 8;
        write_outputs(a, kType, at, {sum[n][2 * half] * factor, sum[n][2 * half + 1] * factor}, gates_at(a, at));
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
