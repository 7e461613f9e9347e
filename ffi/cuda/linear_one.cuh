// A dense matrix in tiles times one token.
#pragma once

#include "cuda/add_norm.cuh"
#include "cuda/low_rank.cuh"
#include "cuda/tiled_linear.cuh"
#include "cuda/token_product.cuh"

namespace jmo {

// Any adapter's blocks come first in the grid; see LowRank. Each other block takes some rows of one band, and loads
// their weights before it waits for x. With kMakesX, x is the result of `norm`. Every block computes that norm for
// itself, which is quicker than a separate kernel, and block 0 writes it out.
template <bool kMakesX>
__global__ void __launch_bounds__(32 * kProductWarps, 2)
    multiply_one(const __grid_constant__ Linear linear, const __grid_constant__ BandGrid grid,
                 const __grid_constant__ AddNorm norm) {
  release_next();
  const LowRank& adapter = grid.adapter;
  const auto read = [&](int span, int at, float (&value)[8]) __attribute__((always_inline)) {
    if constexpr (kMakesX) {
      NormedRow row(norm, span);
      await_previous();
      row.compute(0, blockIdx.x == 0);
      for (int i = 0; i < 8; ++i) value[i] = row.value[i];
    } else {
      if (!linear.independent) await_previous();
      read_quads(linear.x_dtype, linear.x, at, value);
    }
  };
  if (__builtin_expect(int(blockIdx.x) < grid.first_block[0], 0)) {
    const int columns = grid.division.columns;
    multiply_down(adapter, columns, 0, blockIdx.x, reinterpret_cast<float*>(shared_memory()),
                  [&](int span, float (&value)[8]) { read(span, column_in_span(span, columns), value); });
    if (linear.independent && blockIdx.x == 0) await_previous();
    return;
  }
  const BandStack stack = stack_of(linear, grid, blockIdx.x);
  const bool writes = threadIdx.y == 0 && int(lane()) < min(stack.rows, stack.tiles * kTileRows);
  float* const y = stack.y + lane();
  const float bias = writes ? linear.with_bias(stack.top + lane(), 0) : 0;
  if (adapter.rank && writes) prefetch_up(adapter, stack.top + lane());
  const int first_column = kMakesX ? 0 : grid.first_column(blockIdx.x);
  multiply_token(stack, blockIdx.x < grid.early_blocks, [&](int span, float (&value)[8]) {
    read(span, first_column + linear.column_of_x(column_in_span(span, stack.columns)), value);
  });
  float sum = 0;
  if (writes) *y = sum = stack.total(stack.format.code, threadIdx.z, lane() / kTileRows, 0, lane() % kTileRows) + bias;
  if (linear.independent && blockIdx.x == 0) await_previous();
  if (!adapter.rank || threadIdx.y) return;  // Last, so that a layer without an adapter jumps over no code.
  const float term = multiply_up(adapter, 0, writes ? stack.top + lane() : 0);
  if (writes) *y = sum + term;
}

template <bool kMakesX>
void launch_for_one(const Launch& launch, const Linear& linear, const BandGrid& grid, const AddNorm& norm) {
  launch(multiply_one<kMakesX>, linear, grid, norm);
}

}  // namespace jmo
