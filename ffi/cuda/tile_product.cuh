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
  // How many tiles' cells a warp holds at once: one or two. The tiles of a deeper stack pass through these buffers
  // only once, so it takes at most kHeldTokens tokens, and not the kernel for one.
  int buffers;
  int numbers_bytes, stored_bytes, warp_bytes, products_offset, codebooks_offset, shared_bytes;
  // Stacks that are `together` apart have the same format, so shared memory holds that many codebooks.
  int together, codebook_bytes;

  // The block gets a multiple of `together` stacks, each of up to `depth` tiles.
  static Division of(int columns, int tokens, int together, int depth, CellSizes sizes);
  // For a block that has its multiprocessor to itself.
  static Division alone(int columns, int tokens, int together, int depth, CellSizes sizes);
  // For work of several waves: this division with stacks of `depth` tiles, or as it is where that would be slower.
  // `all_tokens` are those of every pass.
  Division deepened(int depth, int all_tokens, CellSizes sizes) const;

  dim3 threads() const { return dim3(32, warps, stacks); }
  __host__ __device__ int depth() const { return 1 << depth_shift; }

  // [tokens, cells, kTileRows]
  __device__ __forceinline__ float* products(int stack, int tile) const {
    const int index = (stack << depth_shift) + tile;
    return reinterpret_cast<float*>(shared_memory() + products_offset + index * tokens * cells * kLineBytes);
  }

  __device__ __forceinline__ uint32_t* codebook(int stack) const {
    return reinterpret_cast<uint32_t*>(shared_memory() + codebooks_offset + (stack & (together - 1)) * codebook_bytes);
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

  // The whole block calls it. For each of its columns of cells, a warp starts their copies, calls `read(first column)`
  // and gives what that returns to `multiply(known format, cell's number, x)`. Every warp reads at least once, even
  // past the end of x. With `paced`, its first cells load slowly; see pace_copies.
  //
  // The dispatch on the format comes first and only once. So it is over by the time x arrives, and far fewer
  // registers spill than with a dispatch in the loop.
  template <class Read, class Multiply>
  __device__ __forceinline__ void each_cell(bool paced, Read read, Multiply multiply) const {
    with_format(format, int8_activations, [&](auto known) __attribute__((always_inline)) {
      const int shift = cell_shift(known.format().code), warps = division.warps;
#pragma unroll 1
      for (int number = unknown(threadIdx.y);; number += warps) {
        start_cells(known.format(), number, 0, min(tiles, division.buffers), paced && number < warps);
        if constexpr (decltype(known)::kCopiesCodebook) {
          if (number < warps && threadIdx.z < division.together)
            start_codebook_copy<decltype(known)::kCode>(division.codebook(threadIdx.z));
        }
        const auto x = read(number << shift);
        if (division.codebook_bytes && number < warps) {  // Every stack takes part, whatever its own format.
          await_copies_of_warp();
          __syncthreads();
        }
        if (number << shift < columns) multiply(known, number, x);
        if ((number + warps) << shift >= columns) return;
      }
    });
    __syncthreads();
  }

  // The product with several tokens. Each warp calls `await_x()` once the copies of its first cells have started.
  template <class Tokens, class Await>
  __device__ __forceinline__ void multiply(const Tokens& x, bool paced, Await await_x) const {
    each_cell(
        paced, [&](int) { return await_x(), x; },
        [&](auto known, int number, const Tokens& x) __attribute__((always_inline)) {
#pragma unroll 1
          for (int done = 0; done < x.count; done += kHeldTokens) multiply_cells(known, unknown(number), x, done);
        });
  }

  // A tile's cell in shared memory.
  template <class Known>
  __device__ __forceinline__ WarpCell cell(Known known, int number, int tile) const {
    const int shift = cell_shift(known.format().code);
    WarpCell cell{{known.format(), min(1 << shift, columns - (number << shift)), stored(tile)}};
    if constexpr (Known::kCopiesCodebook) {
      cell.codebook = division.codebook(threadIdx.z);
      __builtin_assume(cell.codebook != nullptr);
    }
    if constexpr (!Known::kInt8) cell.open(reinterpret_cast<float*>(own_memory()));
    return cell;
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

 private:
  __device__ __forceinline__ char* own_memory() const {
    return shared_memory() + (threadIdx.z * division.warps + threadIdx.y) * division.warp_bytes;
  }
  __device__ __forceinline__ char* stored(int tile) const {
    return own_memory() + division.numbers_bytes + (tile & (division.buffers - 1)) * division.stored_bytes;
  }

  // Starts to copy cell `number` of these tiles to shared memory, in a group for each tile. It also prefetches the
  // warp's next cells of them into the L2 cache.
  __device__ __forceinline__ void start_cells(Format format, int number, int first, int end, bool paced = false) const {
    const int columns = unknown(this->columns), shift = cell_shift(format.code), whole = columns >> shift;
    if (number << shift >= columns) return;
    const Tile shape{format, columns};
    const int cell_bytes = shape.cell_bytes(), tile_bytes = shape.bytes();
    const char* tile = matrix + size_t(unsigned(first_tile + first)) * unsigned(tile_bytes);
#pragma unroll 1
    for (int t = first; t < end; ++t, tile += tile_bytes) {
      const char* const start = tile + number * cell_bytes;
      if (number < whole) {
        start_copy({format, 1 << shift, start}, cell_bytes, stored(t), paced);
      } else {
        start_copy({format, columns - (whole << shift), start}, cell_bytes, stored(t), paced);
      }
      commit_copies();
      const int next = (number + division.warps) * cell_bytes;
#pragma unroll 1
      for (int at = next + 128 * lane(); at < min(next + cell_bytes, tile_bytes); at += 128 * 32)
        prefetch_to_l2(tile + at);
    }
  }

  // Multiplies each tile's cell by the tokens from `done` on. A buffer that is free takes the cell of a later tile.
  template <class Known, class Tokens>
  __device__ __forceinline__ void multiply_cells(Known known, int number, const Tokens& x, int done) const {
    QuantizedTokens held;
    if constexpr (Known::kInt8) held.read(x, done, number, columns);
#pragma unroll 1
    for (int t = 0; t < tiles; ++t) {
      if (t + 1 < tiles && division.buffers > 1) {
        await_earlier_copies_of_thread();
        __syncwarp();
      } else {
        await_copies_of_warp();
      }
      const WarpCell own = cell(known, number, t);
      float* const first = division.products(threadIdx.z, t) + number * kTileRows;
      const Products products{reinterpret_cast<float2*>(first), division.cells * kTileRows / 2};
      known.with_constants([&](auto code, auto... step) __attribute__((always_inline)) {
        constexpr Code kCode = decltype(code)::value;
        if constexpr (Known::kInt8) {
          const float2 product = multiply_integers<kCode, decltype(step)::value...>(own, held);
          if (done + int(quarter()) < x.count) products.write(done + quarter(), product);
        } else {
          multiply_floats<kCode>(own, number << cell_shift(kCode), x, done, products);
        }
      });
      __syncwarp();
      if (const int later = t + division.buffers; later < tiles) start_cells(known.format(), number, later, later + 1);
    }
  }
};

}  // namespace jmo
