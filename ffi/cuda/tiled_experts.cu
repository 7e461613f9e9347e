// The decode kernels for experts in tiles. A record's formats are data, so one kernel serves every layer of a pool.
#include "cuda/tile_product.cuh"
#include "cuda/upload.cuh"

namespace jmo {
namespace {

__device__ __forceinline__ Matrix matrix_of(const Shape& shape, const Task& task, Part part) {
  return part == kDown ? shape.matrix(kDown, task) : shape.side(part, task.format[part], task);
}

// Down's stack, or gate's in a pair, writes them. `top` is its first row.
__device__ __forceinline__ void write_results(const Batch& batch, const Stack& stack, const Task& task, bool is_down,
                                              int top, int at, int tokens) {
  const Shape& shape = batch.shape;
  stack.each_result(tokens, [&](int tile, int token, int row) {
    const int r = top + tile * kTileRows + row;
    const auto result = [&](Part part, int index) {
      const float sum = stack.total(task.format[part].code, index, tile, token, row);
      return shape.biases ? matrix_of(shape, task, part).with_bias(r, sum) : sum;
    };
    if (is_down) {
      batch.y[size_t(batch.order[at + token]) * shape.padded_hidden() + r] = result(kDown, threadIdx.z);
    } else {
      float* const hidden = static_cast<float*>(batch.hidden) + size_t(at + token) * shape.padded_width();
      shape.activation.of_sides(r, shape.side_rows(task.padded_width), result(kGate, threadIdx.z),
                                result(kUp, threadIdx.z + 1), [=](int column, float value) { hidden[column] = value; });
    }
  });
}

__device__ __noinline__ void upload_parts(const Shape& shape, const Task& task, bool is_down, int rows,
                                          ptrdiff_t distance) {
  upload_rows(matrix_of(shape, task, is_down ? kDown : kGate), rows, distance);
  if (!is_down) upload_rows(matrix_of(shape, task, kUp), rows, distance);
}

// For gate and up, a block's stacks are pairs: the same rows of each side. Down's weights load while those are
// computed.
template <bool kIsDown>
__global__ void __launch_bounds__(32 * kProductWarps, 2)
    project(const __grid_constant__ Batch batch, const __grid_constant__ Division division) {
  const Shape& shape = batch.shape;
  if (!kIsDown) await_previous();
  release_next();
  const Task& task = batch.tasks[blockIdx.y];
  const int pair_shift = !kIsDown, block_rows = (division.stacks >> pair_shift) * division.depth() * kTileRows;
  const Part own_part = kIsDown ? kDown : threadIdx.z % 2 ? kUp : kGate;
  const int rows = kIsDown ? shape.padded_hidden() : shape.side_rows(task.padded_width);
  const int top = blockIdx.x * block_rows + (threadIdx.z >> pair_shift) * division.depth() * kTileRows;
  const ptrdiff_t distance = batch.upload_distance ? batch.upload_distance[blockIdx.y] : 0;
  const int begin = task.first, end = begin + task.count;
  const bool halved = !kIsDown && !shape.activation.gated;
  const Stack stack{division,
                    task.format[own_part],
                    shape.int8_activations,
                    task.part[halved ? kUp : own_part],
                    kIsDown ? task.padded_width : division.columns,
                    (halved && own_part == kUp ? rows + top : top) / kTileRows,
                    min(division.depth(), (rows - top) / kTileRows)};
  if (begin == end || blockIdx.x * block_rows >= rows) return await_previous();  // The grid is for the widest layer.
  if (distance) upload_parts(shape, task, kIsDown, block_rows, distance);

#pragma unroll 1
  for (int at = begin;; __syncthreads()) {
    const auto row = [&](int t) {
      const size_t index = kIsDown ? at + t : batch.one_token ? 0 : batch.order[at + t] / batch.top_k;
      return static_cast<const char*>(kIsDown ? batch.hidden : batch.x) + index * division.columns * sizeof(float);
    };
    const auto place = [](int column) { return column; };
    const Tokens<decltype(row), decltype(place)> x{min(division.tokens, end - at), DType::kFloat32, row, place};
    stack.start_loading();
    if (kIsDown) await_previous();
    stack.multiply(x, shape.int8_activations);
    if (own_part != kUp) write_results(batch, stack, task, kIsDown, top, at, x.count);
    if ((at += division.tokens) >= end) return;
  }
}

}  // namespace

void launch_tiled_experts(const Batch& batch, int tasks, int tokens, Queue queue) {
  constexpr int kDepth = 2;
  // In a decode batch few tokens meet one expert, and room for more would leave less for other blocks.
  const int at_once = std::min(tokens, tokens <= kExactTokens ? kPassTokens / 2 : kPassTokens);
  for (const Part part : {kGate, kDown}) {
    const int width = batch.shape.padded_width(), hidden = batch.shape.padded_hidden();
    const int together = part == kDown ? 1 : 2;
    const int tiles = together * (part == kDown ? hidden : batch.shape.side_rows(width)) / kTileRows;
    const Division division = Division::of(part == kDown ? width : hidden, at_once, together, kDepth, batch.cells);
    const int block_tiles = division.stacks * division.depth();
    const dim3 blocks((tiles + block_tiles - 1) / block_tiles, tasks);
    Launch{blocks, division.threads(), queue, size_t(division.shared_bytes)}(
        part == kDown ? project<true> : project<false>, batch, division);
    queue = queue.overlapping();
  }
}

}  // namespace jmo
