// One warp's product of a cell in shared memory and a few tokens, in the order of formats/tiles.h.
#pragma once

#include "cuda/cells.cuh"
#include "cuda/quads.cuh"

namespace jmo {

constexpr int kPassTokens = 8;  // the columns of mma's second operand

// mma's integer sums. They start from a float's bits and are read back as one, since the conversion instruction is
// slow.
struct BiasedSums {
  static constexpr float kBias = 0x1.8p23f;
  uint32_t bits[4] = {to_bits(kBias), to_bits(kBias), to_bits(kBias), to_bits(kBias)};

  __device__ __forceinline__ float value(int index, float bias = kBias) const { return from_bits(bits[index]) - bias; }
};

// `row(token)` is where one's values start, and `place(column)` is the column of x that meets one of the matrix.
template <class RowOf, class PlaceOf>
struct Tokens {
  int count;
  DType dtype;
  RowOf row;
  PlaceOf place;

  __device__ __forceinline__ void read(int token, int at, float (&to)[8]) const {
    read_quads(dtype, row(token), at, to);
  }

  // Starts a cell's columns of the tokens from `token` on towards the L1 cache.
  __device__ __forceinline__ void prefetch(int token, int first, int columns) const {
#pragma unroll 1
    for (; token < count; ++token)
      prefetch_to_l1(row(token) + place(first + min(8 * lane(), columns - 8)) * size_of(dtype));
  }
};

// A warp's 256 values in int8. As mma's second operand, each block is a column.
struct QuantizedColumns {
  uint2 codes;      // a quad of each half of block row_pair()
  float scale;      // of that block
  BiasedSums sums;  // of the codes of blocks 2 * quarter() and the next, and then of their first halves

  // The whole warp calls it, with the values of read_quads.
  __device__ __forceinline__ explicit QuantizedColumns(const float (&value)[8]) {
    int32_t largest = 0;
#pragma unroll
    for (int i = 0; i < 8; ++i) largest = max(largest, magnitude(value[i]));
    largest = max(largest, __shfl_xor_sync(~0u, largest, 1));
    const BlockScale block(max(largest, __shfl_xor_sync(~0u, largest, 2)));
    const auto pair = [&](int i) {
      return __byte_perm(block.code_bits(value[i]), block.code_bits(value[i + 1]), 0x40);
    };
    codes = {__byte_perm(pair(0), pair(2), 0x5410), __byte_perm(pair(4), pair(6), 0x5410)}, scale = block.scale;

    // A row of ones sums a block, and a row that is half ones its first half.
    constexpr uint32_t kOnes = 0x01010101;
    mma_bytes(sums.bits, {kOnes, kOnes}, {kOnes, 0}, codes.x, codes.y);
  }
};

// An Int8Cell as mma wants it. Its size puts neighbouring tokens in different banks of shared memory.
struct alignas(16) QuantizedCell {
  static constexpr int kBlocks = kCellColumns / kBlockColumns;

  uint2 codes[kBlocks][4];  // for each quarter, a quad of each half of the block
  float scales[kBlocks];
  float sums[kBlocks], first_half_sums[kBlocks];  // of the codes

  __device__ __forceinline__ void fill(const QuantizedColumns& own) {
    codes[row_pair()][quarter()] = own.codes;
    if (quarter() == 0) scales[row_pair()] = own.scale;
    if (row_pair()) return;
    reinterpret_cast<float2*>(sums)[quarter()] = {own.sums.value(0), own.sums.value(1)};
    reinterpret_cast<float2*>(first_half_sums)[quarter()] = {own.sums.value(2), own.sums.value(3)};
  }

  template <int kStep>
  __device__ __forceinline__ float sum(int step) const {
    if constexpr (kStep == kBlockColumns) return sums[step];
    return step % 2 ? sums[step / 2] - first_half_sums[step / 2] : first_half_sums[step / 2];
  }
};

// Where a cell's products go: a float2 for each pair of rows.
struct Products {
  float2* start;
  int token_stride;

  __device__ __forceinline__ void write(int token, float2 product) const {
    start[token * token_stride + row_pair()] = product;
  }
};

// Each token is a column of mma's second operand, so a thread gets the sums of two rows for two tokens.
template <Code kCode, int kStep>
__device__ __forceinline__ void multiply_integers(const WarpCell& cell, const QuantizedCell* x, int tokens,
                                                  Products products) {
  constexpr int kOwn = 2, kHalves = kBlockColumns / kStep, kChunkSteps = kChunkColumns / kStep;
  const auto fma = [](float a, float b, float c) { return fmaf(a, b, c); };
  const auto token = [&](int index) -> const QuantizedCell& { return x[min(index, tokens - 1)]; };
  const bool has_minimums = cell.format.has_minimums();
  const float zero = cell.format.zero;
  float2 product[kOwn] = {}, sum[kOwn] = {};
#pragma unroll
  for (int step = 0; step < kCellColumns / kStep; ++step) {
    const int block = step / kHalves, chunk = step / kChunkSteps;
    const auto quads = [&](int half) { return cell.values<kCode>(chunk, block % 2 * 8 | half * 4 | quarter()); };
    const uint2 codes = token(row_pair()).codes[block][quarter()];
    BiasedSums dots;
    if constexpr (kHalves == 1) {
      mma_bytes(dots.bits, quads(0), quads(1), codes.x, codes.y);
    } else {
      mma_bytes(dots.bits, quads(step % 2), step % 2 ? codes.y : codes.x);
    }
    const float2 scale = cell.at(cell.scales, step * kStep);
    const float2 minimum = has_minimums ? cell.at(cell.minimums, step * kStep) : float2{};
#pragma unroll
    for (int t = 0; t < kOwn; ++t) {
      const QuantizedCell& own = token(2 * quarter() + t);
      const float x_scale = own.scales[block], x_sum = own.sum<kStep>(step);
      const auto add = [&](float before, int index, float s, float m) {
        const float dot = dots.value(index, fmaf(zero, x_sum, BiasedSums::kBias));
        return has_minimums ? add_step<true>(before, dot, s, m, x_scale, x_sum, fma)
                            : add_step<false>(before, dot, s, m, x_scale, x_sum, fma);
      };
      sum[t] = {add(sum[t].x, t, scale.x, minimum.x), add(sum[t].y, 2 + t, scale.y, minimum.y)};
      // Past a short cell's end lie other bytes. Their sums are dropped, since a branch would keep the loads apart.
      if ((step + 1) % kChunkSteps == 0 && chunk * kChunkColumns < cell.columns) product[t] = sum[t];
    }
  }
#pragma unroll
  for (int t = 0; t < kOwn; ++t) {
    if (2 * quarter() + t < tokens) products.write(2 * quarter() + t, product[t]);
  }
}

template <Code kCode, class Tokens>
__device__ __forceinline__ void multiply_floats(const WarpCell& cell, int first, const Tokens& x, Products products) {
  constexpr int kAtOnce = 4;
  x.prefetch(0, first, cell.columns);
  for (int done = 0; done < x.count; done += kAtOnce) {
    float sum[kAtOnce][2] = {};
#pragma unroll 1
    for (unsigned column = 4 * quarter(); column < cell.columns; column += 32) {
      const int at = x.place(first + column);
      float weight[2][2][4], value[8];
      x.read(done, at, value);
      cell.weights<kCode>(column, weight[0]);
      cell.weights<kCode>(column + 16, weight[1]);
#pragma unroll
      for (int t = 0; t < kAtOnce; ++t) {
        if (t && done + t >= x.count) break;
        if (t) x.read(done + t, at, value);
#pragma unroll
        for (int i = 0; i < 16; ++i) sum[t][i % 2] = fmaf(weight[i / 8][i % 2][i / 2 % 4], value[i / 2], sum[t][i % 2]);
      }
    }
#pragma unroll
    for (int t = 0; t < kAtOnce; ++t) {
      if (t && done + t >= x.count) break;
      for (float& own : sum[t]) {
        own += __shfl_xor_sync(~0u, own, 1);
        own += __shfl_xor_sync(~0u, own, 2);
      }
      if (quarter() == 0) products.write(done + t, {sum[t][0], sum[t][1]});
    }
  }
}

}  // namespace jmo
