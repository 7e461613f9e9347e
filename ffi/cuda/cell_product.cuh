// One warp's product of a cell in shared memory and a few tokens, in the order of summation of formats/tiles.h. The
// weights are the first operand of mma, and the tokens the second. cells.cuh defines row_pair() and quarter().
#pragma once

#include "cuda/cells.cuh"
#include "cuda/quads.cuh"

namespace jmo {

constexpr int kPassTokens = 8;  // the columns of mma's second operand
constexpr int kHeldTokens = 4;  // that a warp multiplies at once, from its registers
constexpr int kCellChunks = kCellColumns / kChunkColumns;

// The int32 accumulators of an mma. They start at the bits of 1.5 * 2^23, so that each can be read as a float and that
// bias subtracted. This is exact, and avoids the slow conversion instruction.
struct BiasedSums {
  static constexpr float kBias = 0x1.8p23f;
  uint32_t bits[4] = {to_bits(kBias), to_bits(kBias), to_bits(kBias), to_bits(kBias)};

  __device__ __forceinline__ float value(int index, float bias = kBias) const { return from_bits(bits[index]) - bias; }
};

// The rows of x in global memory. `row(token)` is the address of a token's row, and `place(column)` is the column of x
// that multiplies this column of the matrix.
template <class RowOf, class PlaceOf>
struct Tokens {
  int count;
  DType dtype;
  RowOf row;
  PlaceOf place;

  __device__ __forceinline__ void read(int token, int at, float (&to)[8]) const {
    read_quads(dtype, row(token), at, to);
  }

  // Prefetches one cell's columns into the L1 cache, for the tokens from `token` on.
  __device__ __forceinline__ void prefetch(int token, int first, int columns) const {
#pragma unroll 1
    for (; token < count; ++token)
      prefetch_to_l1(row(token) + place(first + min(8 * lane(), columns - 8)) * size_of(dtype));
  }
};

// 256 values of x, quantized to int8 by one warp. Each block of 32 values is one column of mma's second operand.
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
    sums = sums_of(codes);
  }

  // Sums the codes with an mma: a row of ones gives a block's sum, and a row that is half ones that of its first half.
  __device__ __forceinline__ static BiasedSums sums_of(uint2 codes) {
    constexpr uint32_t kOnes = 0x01010101;
    BiasedSums sums;
    mma_bytes(sums.bits, {kOnes, kOnes}, {kOnes, 0}, codes.x, codes.y);
    return sums;
  }
};

// One cell's columns of up to kHeldTokens tokens, quantized to int8 in a warp's registers. In each chunk of 64 columns,
// a token's two blocks are neighbouring columns of mma's second operand. So the sums of token t land in the threads
// whose quarter() is t.
struct QuantizedTokens {
  struct Chunk {  // as in QuantizedColumns, whose sums would cost too many registers
    uint2 codes;
    float scale;
  } chunks[kCellChunks] = {};

  // The whole warp calls it. It quantizes one token at a time, since an expert seldom has all four, and deals each out
  // to its eight threads. What lies past the last token or the last column is dropped, so any values will do.
  template <class Tokens>
  __device__ __forceinline__ void read(const Tokens& x, int first_token, int span, int columns) {
    const int at = x.place(column_in_span(span, columns)), count = min(kHeldTokens, x.count - first_token);
    float next[8];
    x.read(first_token, at, next);
    int token = 0;
#pragma unroll 1
    do {
      float value[8];
      memcpy(value, next, sizeof value);
      if (token + 1 < count) x.read(first_token + token + 1, at, next);
      const QuantizedColumns own(value);
#pragma unroll
      for (int chunk = 0; chunk < kCellChunks; ++chunk) {
        const auto dealt = [&](auto word) { return __shfl_sync(~0u, word, 8 * chunk + lane() % 8); };
        const Chunk given{{dealt(own.codes.x), dealt(own.codes.y)}, dealt(own.scale)};
        if (int(lane()) / 8 >= token) chunks[chunk] = given;
      }
    } while (++token < count);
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

// The product with int8 activations. A thread gets that of its two rows with token quarter().
template <Code kCode, int kStep>
__device__ __forceinline__ float2 multiply_integers(const WarpCell& cell, const QuantizedTokens& x) {
  constexpr int kHalves = kBlockColumns / kStep;
  const auto fma = [](float a, float b, float c) { return fmaf(a, b, c); };
  float2 product{};
  float sum[2] = {};
#pragma unroll
  for (int chunk = 0; chunk < kCellChunks; ++chunk) {
    const QuantizedTokens::Chunk& own = x.chunks[chunk];
    const BiasedSums sums = QuantizedColumns::sums_of({unknown(own.codes.x), own.codes.y});  // for each tile anew
#pragma unroll
    for (int step = 0; step < 2 * kHalves; ++step) {
      const int block = step / kHalves, group = (chunk * kChunkColumns + step * kStep) >> cell.format.group_shift;
      const auto quads = [&](int half) { return cell.values<kCode>(chunk, block * 8 | half * 4 | quarter()); };
      BiasedSums dots;  // Those with the other block of x mean nothing.
      if constexpr (kHalves == 1) {
        mma_bytes(dots.bits, quads(0), quads(1), own.codes.x, own.codes.y);
      } else {
        mma_bytes(dots.bits, quads(step % 2), step % 2 ? own.codes.y : own.codes.x);
      }
      const float whole = sums.value(block), first_half = sums.value(2 + block);
      const float x_scale = __shfl_sync(~0u, own.scale, 4 * (2 * quarter() + block));
      const float x_sum = kHalves == 1 ? whole : step % 2 ? whole - first_half : first_half;
      Several<float, 2> scale, minimum{};
      cell.read_scales<2>(group, group + 1, 1, 2 * row_pair(), scale.at, minimum.at);
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        const float dot = dots.value(2 * row + block, fmaf(cell.format.zero, x_sum, BiasedSums::kBias));
        sum[row] = cell.format.has_minimums()
                       ? add_step<true>(sum[row], dot, scale.at[row], minimum.at[row], x_scale, x_sum, fma)
                       : add_step<false>(sum[row], dot, scale.at[row], 0.f, x_scale, x_sum, fma);
      }
    }
    // Chunks past a short cell's end hold unrelated bytes. They are multiplied and dropped, since a branch would stop
    // the loads from being issued together.
    if (chunk * kChunkColumns < cell.columns) product = {sum[0], sum[1]};
  }
  return product;
}

// The product with float activations, for up to kHeldTokens tokens from token `done` on. `first` is the cell's first
// column. Each quarter keeps one of the four sums that formats/tiles.h specifies.
template <Code kCode, class Tokens>
__device__ __forceinline__ void multiply_floats(const WarpCell& cell, int first, const Tokens& x, int done,
                                                Products products) {
  x.prefetch(done, first, cell.columns);
  float sum[kHeldTokens][2] = {};
#pragma unroll 1
  for (unsigned column = 4 * quarter(); column < cell.columns; column += 32) {
    const int at = x.place(first + column);
    float weight[2][2][4], value[8];
    x.read(done, at, value);
    cell.weights<kCode>(column, weight[0]);
    cell.weights<kCode>(column + 16, weight[1]);
#pragma unroll
    for (int t = 0; t < kHeldTokens; ++t) {
      if (t && done + t >= x.count) break;
      if (t) x.read(done + t, at, value);
#pragma unroll
      for (int i = 0; i < 16; ++i) sum[t][i % 2] = fmaf(weight[i / 8][i % 2][i / 2 % 4], value[i / 2], sum[t][i % 2]);
    }
  }
#pragma unroll
  for (int t = 0; t < kHeldTokens; ++t) {
    if (t && done + t >= x.count) break;
    for (float& own : sum[t]) {
      own += __shfl_xor_sync(~0u, own, 1);
      own += __shfl_xor_sync(~0u, own, 2);
    }
    if (quarter() == 0) products.write(done + t, {sum[t][0], sum[t][1]});
  }
}

}  // namespace jmo
