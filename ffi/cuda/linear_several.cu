// A dense matrix in tiles times a few tokens.
#include "cuda/tiled_linear.cuh"

namespace jmo {
namespace {

// A block takes some rows of one band, for one pass of tokens; see BandGrid and tile_product.cuh. Its first weights are
// loaded before the wait. An `independent` layer does not wait for x, so its first block waits at the end; see Queue.
__global__ void __launch_bounds__(32 * kProductWarps, 2)
    multiply(const __grid_constant__ Linear linear, const __grid_constant__ BandGrid grid) {
  release_next();
  const Division& division = grid.division;
  const int block = blockIdx.x >> grid.pass_shift, at = (blockIdx.x - (block << grid.pass_shift)) * division.tokens;
  if (at >= linear.tokens) return;
  const BandStack stack = stack_of(linear, grid, block);
  const int first_column = grid.first_column(block), stride = grid.groups * division.columns;
  const auto row = [&](int t) {
    return static_cast<const char*>(linear.x) + (size_t(at + t) * stride + first_column) * size_of(linear.x_dtype);
  };
  const auto place = [&](int column) { return linear.column_of_x(column); };
  const Tokens<decltype(row), decltype(place)> x{min(division.tokens, linear.tokens - at), linear.x_dtype, row, place};
  stack.multiply(x, blockIdx.x < grid.early_blocks, [&] {
    if (!linear.independent) await_previous();
  });
  stack.each_result(x.count, [&](int tile, int token, int row) {
    const int within = tile * kTileRows + row, r = stack.top + within;
    const float sum = stack.total(stack.format.code, threadIdx.z, tile, token, row);
    if (within < stack.rows) stack.y[size_t(at + token) * linear.matrix.rows() + within] = linear.with_bias(r, sum);
  });
  if (linear.independent && blockIdx.x == 0) await_previous();
}

}  // namespace

void launch_for_several(const Launch& launch, const Linear& linear, const BandGrid& grid) {
  launch(multiply, linear, grid);
}

}  // namespace jmo
