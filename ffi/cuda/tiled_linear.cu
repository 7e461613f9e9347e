// Dense matrices in tiles: their product with a few tokens, and their rows as floats.
#include <utility>

#include "core/call.h"
#include "cuda/add_norm.cuh"
#include "cuda/tile_product.cuh"

namespace jmo {
namespace {

constexpr int kRowsThatFillTheGpu = 4096;  // with one tile to a warp

// A band has blocks of its own. Those of the same tiles, for each pass of tokens, are neighbours, so that the L2
// cache serves all but one.
struct Grid {
  Division division;
  int pass_shift;
  int first_block[kMostBands + 1];
};

// For one token, each block computes the norm for itself, which is quicker than a kernel before this one. Blocks that
// read x as floats all write it, with the same bits.
__device__ __forceinline__ void make_x(const AddNorm& norm, const Division& division, bool quantizes) {
  NormedRow row(norm);
  await_previous();
  row.compute(0, blockIdx.x == 0 || !quantizes);
  if (quantizes && threadIdx.z == 0 && threadIdx.y * kCellColumns < norm.columns)
    division.quantized(threadIdx.y)->fill(row.value);
  __syncthreads();
}

bool can_make_x(const Linear& linear, const Division& division) {
  constexpr int kMostRows = 65536;  // A head has so many blocks that repeating the norm would cost more.
  const bool in_order = linear.run_shift == Linear{}.run_shift;
  const bool a_warp_for_each_cell = division.warps * kCellColumns >= division.columns;
  return linear.tokens == 1 && in_order && a_warp_for_each_cell && linear.matrix.rows() <= kMostRows;
}

__global__ void __launch_bounds__(32 * kProductWarps, 2)
    multiply(const __grid_constant__ Linear linear, const __grid_constant__ Grid grid,
             const __grid_constant__ AddNorm norm) {
  release_next();
  const Division& division = grid.division;
  const int block = blockIdx.x >> grid.pass_shift, at = (blockIdx.x - (block << grid.pass_shift)) * division.tokens;
  if (at >= linear.tokens) return;
  int band = 0;
  while (block >= grid.first_block[band + 1]) ++band;
  const Matrix& matrix = linear.matrix.band[band];
  const int tile = ((block - grid.first_block[band]) * division.stacks + threadIdx.z) << division.depth_shift;
  const int tiles = min(division.depth(), (matrix.rows + kTileRows - 1) / kTileRows - tile);
  const Stack stack{division, matrix.format, linear.int8_activations, matrix.start, division.columns, tile, tiles};
  stack.start_loading();
  const auto row = [&](int t) {
    return static_cast<const char*>(linear.x) + size_t(at + t) * division.columns * size_of(linear.x_dtype);
  };
  const auto place = [&](int column) { return linear.column_of_x(column); };
  const Tokens<decltype(row), decltype(place)> x{min(division.tokens, linear.tokens - at), linear.x_dtype, row, place};
  const bool quantizes = linear.int8_activations && is_integer(matrix.format.code);
  if (norm.rows) {
    make_x(norm, division, quantizes);
  } else if (!linear.independent) {
    await_previous();
  }
  stack.multiply(x, quantizes && !norm.rows);
  stack.each_result(x.count, [&](int own, int token, int row) {
    const int within = (tile + own) * kTileRows + row, r = linear.matrix.top[band] + within;
    const float sum = stack.total(matrix.format.code, threadIdx.z, own, token, row);
    if (within < matrix.rows) linear.y[size_t(at + token) * linear.matrix.rows() + r] = linear.with_bias(r, sum);
  });
  if (linear.independent && blockIdx.x == 0) await_previous();
}

constexpr int kRunsPerBlock = kCellColumns / kRunColumns;

// Neighbouring threads take a tile's rows.
__global__ void take_rows(const __grid_constant__ TakeRows take) {
  const int index = blockIdx.x * kTileRows + threadIdx.x % kTileRows;
  const int column = (blockIdx.y * kRunsPerBlock + threadIdx.x / kTileRows) * kRunColumns;
  if (index < take.count && column < take.matrix.columns()) take.take_run(index, column);
}

}  // namespace

void launch_tiled_linear(const Linear& linear, AddNorm norm, Queue queue) {
  const Bands& matrix = linear.matrix;
  CellSizes cells;
  for (int b = 0; b < matrix.count; ++b) cells.include(matrix.band[b].format);
  const int depth = matrix.rows() > kRowsThatFillTheGpu ? 2 : 1;
  Grid grid{Division::of(matrix.columns(), linear.tokens, 1, depth, cells)};
  const Division& division = grid.division;
  while (division.tokens << grid.pass_shift < linear.tokens) ++grid.pass_shift;
  for (int b = 0, rows = division.stacks * division.depth() * kTileRows; b < matrix.count; ++b) {
    grid.first_block[b + 1] = grid.first_block[b] + (matrix.band[b].rows + rows - 1) / rows;
  }
  const dim3 blocks(grid.first_block[matrix.count] << grid.pass_shift);
  if (!can_make_x(linear, division)) queue = launch_first(std::exchange(norm, {}), queue);
  Launch{blocks, division.threads(), queue, size_t(division.shared_bytes)}(multiply, linear, grid, norm);
}

void launch_take_rows(const TakeRows& take, Queue queue) {
  const dim3 blocks((take.count + kTileRows - 1) / kTileRows,
                    (take.matrix.columns() + kCellColumns - 1) / kCellColumns);
  Launch{blocks, kTileRows * kRunsPerBlock, queue.stream}(take_rows, take);
}

}  // namespace jmo
