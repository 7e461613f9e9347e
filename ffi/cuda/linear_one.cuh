// A dense matrix in tiles times one token.
#pragma once

#include "cuda/add_norm.cuh"
#include "cuda/tiled_linear.cuh"
#include "cuda/token_product.cuh"

namespace jmo {

constexpr int kBlocksThatStartEarly = 400;  // about as many as an H100 holds at once

// Each block computes the norm for itself, which is quicker than a kernel before this one.
template <bool kMakesX>
__global__ void __launch_bounds__(32 * kMostWarpsForOne)
    multiply_one(const __grid_constant__ Linear linear, const __grid_constant__ BandGrid grid,
                 const __grid_constant__ AddNorm norm) {
  release_next();
  const BandStack stack = stack_of(linear, grid, blockIdx.x);
  const bool writes = threadIdx.y == 0 && int(lane()) < min(stack.rows, stack.tiles * kTileRows);
  float* const y = stack.y + lane();
  const float bias = writes ? linear.with_bias(stack.top + lane(), 0) : 0;
  multiply_token(stack, blockIdx.x < kBlocksThatStartEarly, [&](int span, float (&value)[8]) {
    if constexpr (kMakesX) {
      NormedRow row(norm, span);
      await_previous();
      row.compute(0, blockIdx.x == 0);
      for (int i = 0; i < 8; ++i) value[i] = row.value[i];
    } else {
      const int at = linear.column_of_x(column_in_span(span, stack.columns));
      if (!linear.independent) await_previous();
      read_quads(linear.x_dtype, linear.x, at, value);
    }
  });
  if (writes) *y = stack.total(stack.format.code, threadIdx.z, lane() / kTileRows, 0, lane() % kTileRows) + bias;
  if (linear.independent && blockIdx.x == 0) await_previous();
}

template <bool kMakesX>
void launch_for_one(const Launch& launch, const Linear& linear, const BandGrid& grid, const AddNorm& norm) {
  launch(multiply_one<kMakesX>, linear, grid, norm);
}

}  // namespace jmo
