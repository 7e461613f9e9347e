// Dense matrices in tiles: their product with a few tokens, and their rows as floats.
#include <utility>

#include "cuda/add_norm.cuh"
#include "cuda/token_product.cuh"
#include "protocol/call.h"

namespace jmo {
namespace {

constexpr int kRowsThatFillTheGpu = 4096;   // with one tile to a warp
constexpr int kBlocksThatStartEarly = 400;  // about as many as an H100 holds at once

// A band has blocks of its own. Those of the same tiles, for each pass of tokens, are neighbours, so that the L2
// cache serves all but one.
struct Grid {
  Division division;
  int pass_shift;
  int first_block[kMostBands + 1];
};

// A warp's stack in one of the bands.
struct BandStack : Stack {
  int top, rows;  // its first row among all, and how many its band has from there on
};

__device__ __forceinline__ BandStack stack_of(const Linear& linear, const Grid& grid, int block) {
  const Division& division = grid.division;
  int band = 0;
  while (block >= grid.first_block[band + 1]) ++band;
  const Matrix& matrix = linear.matrix.band[band];
  const int tile = ((block - grid.first_block[band]) * division.stacks + threadIdx.z) << division.depth_shift;
  const int rows = matrix.rows - tile * kTileRows, tiles = min(division.depth(), (rows + kTileRows - 1) / kTileRows);
  return {{division, matrix.format, linear.int8_activations, matrix.start, division.columns, tile, tiles},
          linear.matrix.top[band] + tile * kTileRows,
          rows};
}

// Each block computes the norm for itself, which is quicker than a kernel before this one.
template <bool kMakesX>
__global__ void __launch_bounds__(32 * kProductWarps, 2)
    multiply_one(const __grid_constant__ Linear linear, const __grid_constant__ Grid grid,
                 const __grid_constant__ AddNorm norm) {
  release_next();
  const BandStack stack = stack_of(linear, grid, blockIdx.x);
  const bool writes = threadIdx.y == 0 && int(lane()) < min(stack.rows, stack.tiles * kTileRows);
  float* const y = linear.y + stack.top + lane();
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

bool can_make_x(const Linear& linear, const Division& division) {
  constexpr int kMostRows = 65536;  // A head has so many blocks that repeating the norm would cost more.
  const bool in_order = linear.run_shift == Linear{}.run_shift;
  return linear.tokens == 1 && in_order && division.warps >= division.cells && linear.matrix.rows() <= kMostRows;
}

__global__ void __launch_bounds__(32 * kProductWarps, 2)
    multiply(const __grid_constant__ Linear linear, const __grid_constant__ Grid grid) {
  release_next();
  const Division& division = grid.division;
  const int block = blockIdx.x >> grid.pass_shift, at = (blockIdx.x - (block << grid.pass_shift)) * division.tokens;
  if (at >= linear.tokens) return;
  const BandStack stack = stack_of(linear, grid, block);
  stack.start_loading();
  const auto row = [&](int t) {
    return static_cast<const char*>(linear.x) + size_t(at + t) * division.columns * size_of(linear.x_dtype);
  };
  const auto place = [&](int column) { return linear.column_of_x(column); };
  const Tokens<decltype(row), decltype(place)> x{min(division.tokens, linear.tokens - at), linear.x_dtype, row, place};
  if (!linear.independent) await_previous();
  stack.multiply(x, linear.int8_activations && is_integer(stack.format.code));
  stack.each_result(x.count, [&](int tile, int token, int row) {
    const int within = tile * kTileRows + row, r = stack.top + within;
    const float sum = stack.total(stack.format.code, threadIdx.z, tile, token, row);
    if (within < stack.rows) linear.y[size_t(at + token) * linear.matrix.rows() + r] = linear.with_bias(r, sum);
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
  if (!norm.is_pre_norm() || !can_make_x(linear, division)) queue = launch_first(std::exchange(norm, {}), queue);
  Launch launch{blocks, division.threads(), queue, size_t(division.shared_bytes)};
  if (!grid.pass_shift) launch.weights = matrix.bytes();
  if (linear.tokens > 1) return launch(multiply, linear, grid);
  launch(norm.rows ? multiply_one<true> : multiply_one<false>, linear, grid, norm);
}

void launch_take_rows(const TakeRows& take, Queue queue) {
  const dim3 blocks((take.count + kTileRows - 1) / kTileRows,
                    (take.matrix.columns() + kCellColumns - 1) / kCellColumns);
  Launch{blocks, kTileRows * kRunsPerBlock, queue.stream}(take_rows, take);
}

}  // namespace jmo
