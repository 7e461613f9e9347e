// A block's product of a few tiles of a packed matrix and a few tokens.
//
// A stack is one or more tiles of 16 rows, one below the other. threadIdx.z picks the block's stack, and the warps
// along threadIdx.y share that stack's columns: each takes one column of cells at a time. A warp writes each cell's
// product to shared memory. After a barrier, Stack::total adds them in the order of formats/tiles.h, so the bits do not
// depend on how many warps there are.
#pragma once

#include "cuda/cell_product.cuh"
#include "cuda/common_formats.cuh"
#include "formats/record.h"

namespace jmo {

constexpr int kProductWarps = 16;  // at most

// How a block divides its warps and its shared memory. The shared memory holds each warp's own cells and scales, then
// the cells' products, and then any codebooks.
struct Division {
  int columns;  // of x. A matrix may have fewer.
  int tokens;   // in one pass
  int warps, stacks, depth_shift, cells;
  int numbers_bytes, stored_bytes, warp_bytes, products_offset, codebooks_offset, shared_bytes;
  // Only for one token: how many codebooks shared memory holds, and the bytes of each.
  int codebooks, codebook_bytes;

  // The block gets a multiple of `together` stacks, each of up to `depth` tiles. Stacks that are `together` apart must
  // have the same format.
  static Division of(int columns, int tokens, int together, int depth, CellSizes sizes);
  // For a block that has its multiprocessor to itself.
  static Division alone(int columns, int tokens, int together, int depth, CellSizes sizes);

  dim3 threads() const { return dim3(32, warps, stacks); }
  __host__ __device__ int depth() const { return 1 << depth_shift; }

  // [tokens, cells, kTileRows]
  __device__ __forceinline__ float* products(int stack, int tile) const {
    const int index = (stack << depth_shift) + tile;
    return reinterpret_cast<float*>(shared_memory() + products_offset + index * tokens * cells * kLineBytes);
  }

  __device__ __forceinline__ uint32_t* codebook(int stack) const {
    return reinterpret_cast<uint32_t*>(shared_memory() + codebooks_offset + (stack & (codebooks - 1)) * codebook_bytes);
  }
};

// A warp's view of its stack.
struct Stack {
  const Division& division;
  Format format;
  bool int8_activations;
  const char* matrix;
  int columns, first_tile;
  int tiles;  // none past the matrix's end

  // The whole block calls it. Each warp calls `await_x()` once the copies of its first cells have started; see
  // pace_copies for `paced`. The inner loop's first round, with `done` negative, starts those copies through the same
  // dispatch on the format as the products. So that code is in the instruction cache by the time x arrives.
  template <class Tokens, class Await>
  __device__ __forceinline__ void multiply(const Tokens& x, bool paced, Await await_x) const {
    const int shift = cell_shift(format.code);
#pragma unroll 1
    for (int number = threadIdx.y; tiles > 0 && number << shift < columns; number += division.warps) {
#pragma unroll 1
      for (int done = -kHeldTokens; done < x.count; done += kHeldTokens) {
        QuantizedTokens held;
        if (done == 0) await_x();
        if (done >= 0 && int8_activations && is_integer(format.code)) held.read(x, done, number << shift, columns);
        with_format(format, int8_activations, [&](auto known) __attribute__((always_inline)) {
          if (done >= 0) return multiply_cells(known, unknown(number), x, done, held);
          start_cells(known.format(), unknown(number), paced && number < division.warps);
          known.prefetch();
        });
      }
    }
    __syncthreads();
  }

  // After multiply(): the stack's warps share its results. Calls `body(tile, token, row in the tile)`.
  template <class Body>
  __device__ __forceinline__ void each_result(int tokens, Body body) const {
#pragma unroll 1
    for (int i = threadIdx.y * 2 + lane() / kTileRows; i < tokens << division.depth_shift; i += division.warps * 2) {
      if (const int tile = i & (division.depth() - 1); tile < tiles)
        body(tile, i >> division.depth_shift, lane() % kTileRows);
    }
  }

  // One row's result for one token, in any stack of the block. `code` is that of the stack's format.
  __device__ __forceinline__ float total(Code code, int stack, int tile, int token, int row) const {
    const float* product = division.products(stack, tile) + token * division.cells * kTileRows + row;
    const int shift = cell_shift(code), count = ((columns - 1) >> shift) + 1;
    const int segment = segment_columns(columns) >> shift;
    float total = 0, sum = 0;
#pragma unroll 8
    for (int cell = 0, left = segment; cell < count; ++cell) {
      sum += product[cell * kTileRows];
      if (--left == 0 || cell == count - 1) total += sum, sum = 0, left = segment;
    }
    return total;
  }

  __device__ __forceinline__ char* own_memory() const {
    return shared_memory() + (threadIdx.z * division.warps + threadIdx.y) * division.warp_bytes;
  }
  __device__ __forceinline__ char* stored(int tile) const {
    return own_memory() + division.numbers_bytes + tile * division.stored_bytes;
  }

  // Starts to copy cell `number` of each tile to shared memory, and prefetches the warp's next cells into the L2 cache.
  __device__ __forceinline__ void start_cells(Format format, int number, bool paced = false) const {
    const int columns = unknown(this->columns), shift = cell_shift(format.code), whole = columns >> shift;
    if (number << shift >= columns) return;
    const Tile shape{format, columns};
    const int cell_bytes = shape.cell_bytes(), tile_bytes = shape.bytes();
    const char* tile = matrix + size_t(unsigned(first_tile)) * unsigned(tile_bytes);
#pragma unroll 1
    for (int t = 0; t < tiles; ++t, tile += tile_bytes) {
      const char* const start = tile + number * cell_bytes;
      if (number < whole) {
        start_copy({format, 1 << shift, start}, cell_bytes, stored(t), paced);
      } else {
        start_copy({format, columns - (whole << shift), start}, cell_bytes, stored(t), paced);
      }
      const int next = (number + division.warps) * cell_bytes;
#pragma unroll 1
      for (int at = next + 128 * lane(); at < min(next + cell_bytes, tile_bytes); at += 128 * 32)
        prefetch_to_l2(tile + at);
    }
  }

 private:
  template <class Known, class Tokens>
  __device__ __forceinline__ void multiply_cells(Known known, int number, const Tokens& x, int done,
                                                 const QuantizedTokens& held) const {
    const int shift = cell_shift(known.format().code);
    await_copies_of_warp();
#pragma unroll 1
    for (int t = 0; t < tiles; ++t) {
      WarpCell cell{{known.format(), min(1 << shift, unknown(columns) - (number << shift)), stored(t)}};
      float* const first = division.products(threadIdx.z, t) + number * kTileRows;
      const Products products{reinterpret_cast<float2*>(first), division.cells * kTileRows / 2};
      if constexpr (!Known::kInt8) cell.open(reinterpret_cast<float*>(own_memory()));
      known.with_constants([&](auto code, auto... step) __attribute__((always_inline)) {
        constexpr Code kCode = decltype(code)::value;
        if constexpr (Known::kInt8) {
          const float2 product = multiply_integers<kCode, decltype(step)::value...>(cell, held);
          if (done + int(quarter()) < x.count) products.write(done + quarter(), product);
        } else {
          multiply_floats<kCode>(cell, number << shift, x, done, products);
        }
      });
      __syncwarp();
    }
  }
};

}  // namespace jmo
