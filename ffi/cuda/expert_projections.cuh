// The decode kernels for packed experts: one for gate and up with the activation, and one for down. Each has a form for
// one token and a form for several. A record's formats are data, so one kernel serves every layer of a pool.
//
// blockIdx.y picks a task, and blockIdx.x a run of the matrix's rows. tile_product.cuh says how a block divides those
// among its warps. The kernel for gate and up waits for the plan of captured.cu before it releases the one for down. So
// down may read the tasks and load its weights at once, and waits only before it reads `hidden`.
#pragma once

#include "cuda/tiled_experts.cuh"
#include "cuda/token_product.cuh"
#include "cuda/upload.cuh"

namespace jmo {
namespace {

__device__ __forceinline__ Matrix matrix_of(const Shape& shape, const Task& task, Part part) {
  return part == kDown ? shape.matrix(kDown, task) : shape.side(part, task.format[part], task);
}

__device__ __noinline__ void upload_parts(const Shape& shape, const Task& task, bool is_down, int rows,
                                          ptrdiff_t distance) {
  upload_rows(matrix_of(shape, task, is_down ? kDown : kGate), rows, distance);
  if (!is_down) upload_rows(matrix_of(shape, task, kUp), rows, distance);
}

// A warp's part of its block's task. For gate and up the stacks come in pairs: an even threadIdx.z has some rows of
// gate, and the next has the same rows of up.
template <bool kIsDown>
struct Projection {
  const Batch& batch;
  const Division& division;
  const unsigned task_index = blockIdx.y, stack_index = threadIdx.z;
  const Task task = batch.tasks[task_index];
  const ptrdiff_t distance = batch.upload_distance ? batch.upload_distance[task_index] : 0;
  const bool is_up = !kIsDown && stack_index % 2;
  const int block_rows = (division.stacks >> !kIsDown) * division.depth() * kTileRows;
  const int rows = kIsDown ? batch.shape.padded_hidden() : batch.shape.side_rows(task.padded_width);
  const int top = blockIdx.x * block_rows + (stack_index >> !kIsDown) * division.depth() * kTileRows;

  // Returns whether the block has work, since the grid is sized for the widest layer. If the expert is being uploaded
  // to a lent slot, the block first copies its own rows there.
  __device__ __forceinline__ bool start() const {
    if (!task.count || blockIdx.x * block_rows >= rows) return false;
    if (distance) upload_parts(batch.shape, batch.tasks[blockIdx.y], kIsDown, block_rows, distance);
    return true;
  }

  __device__ __forceinline__ Stack stack() const {
    const bool halved = !batch.shape.activation.gated;
    return {division,
            kIsDown ? task.format[kDown]
            : is_up ? task.format[kUp]
                    : task.format[kGate],
            batch.shape.int8_activations,
            kIsDown           ? task.part[kDown]
            : is_up || halved ? task.part[kUp]
                              : task.part[kGate],
            kIsDown ? task.padded_width : division.columns,
            (is_up && halved ? rows + top : top) / kTileRows,
            min(division.depth(), (rows - top) / kTileRows)};
  }

  __device__ __forceinline__ int tokens_in_pass(int done) const { return min(division.tokens, task.count - done); }

  // Of a row of the stack: down's, or gate's and up's.
  __device__ __forceinline__ float2 biases(int row) const {
    if (!batch.shape.biases) return {};
    const auto of = [&](Part part) { return matrix_of(batch.shape, task, part).bias[top + row]; };
    return kIsDown ? float2{of(kDown)} : float2{of(kGate), of(kUp)};
  }

  // Which row of hidden or of x an entry of the sorted order has, and where that lies.
  __device__ __forceinline__ unsigned input_row(int at) const { return kIsDown ? at : batch.order[at] / batch.top_k; }
  __device__ __forceinline__ const char* input(size_t row) const {
    return static_cast<const char*>(kIsDown ? batch.hidden : batch.x) + row * division.columns * sizeof(float);
  }

  // The row of y or of hidden for an entry of the sorted order.
  __device__ __forceinline__ float* output(int at) const {
    if (kIsDown) return batch.y + size_t(batch.order[at]) * batch.shape.padded_hidden();
    return static_cast<float*>(batch.hidden) + size_t(at) * batch.shape.padded_width();
  }

  // Writes one row's result. For gate and up, only the stack of gate calls it, and reads the sums of both.
  __device__ __forceinline__ void write(const Stack& stack, int token, int row, float2 biases, float* to) const {
    const auto total = [&](Part part, int index) {
      return stack.total(task.format[part].code, index, row / kTileRows, token, row % kTileRows);
    };
    if (kIsDown) {
      to[top + row] = total(kDown, threadIdx.z) + biases.x;
    } else {
      batch.shape.activation.of_sides(top + row, rows, total(kGate, threadIdx.z) + biases.x,
                                      total(kUp, threadIdx.z + 1) + biases.y,
                                      [=](int column, float value) { to[column] = value; });
    }
  }
};

// Multiplies the task's tokens from `done` on.
template <bool kIsDown>
__device__ __forceinline__ void multiply_pass(const Projection<kIsDown>& own, int done) {
  const int first = own.task.first + done, count = own.tokens_in_pass(done);
  const unsigned rows = own.input_row(first + min(int(lane()), count - 1));  // Thread t finds that of token t.
  const auto row = [&](int t) { return own.input(__shfl_sync(~0u, rows, t)); };
  const auto place = [](int column) { return column; };
  own.stack().multiply(Tokens<decltype(row), decltype(place)>{count, DType::kFloat32, row, place}, false, [] {
    if (kIsDown) await_previous();
  });
}

template <bool kIsDown>
__device__ __forceinline__ void write_pass(const Projection<kIsDown>& own, int done) {
  const Stack stack = own.stack();
  stack.each_result(own.tokens_in_pass(done), [&](int tile, int token, int row) {
    row += tile * kTileRows;
    own.write(stack, token, row, own.biases(row), own.output(own.task.first + done + token));
  });
}

// For several tokens, which it takes in passes of Division::tokens. The task is read again after the product, since
// to keep it in registers would spill them.
template <bool kIsDown>
__global__ void __launch_bounds__(32 * kProductWarps, 2)
    project(const __grid_constant__ Batch batch, const __grid_constant__ Division division) {
  if (!kIsDown) await_previous();
  release_next();
  const auto projection = [&] {
    return Projection<kIsDown>{batch, division, unknown(blockIdx.y), unknown(threadIdx.z)};
  };
  if (!projection().start()) return await_previous();
#pragma unroll 1
  for (int done = 0;; __syncthreads()) {
    multiply_pass(projection(), done);
    const Projection<kIsDown> own = projection();
    if (!own.is_up) write_pass(own, done);
    if ((done += division.tokens) >= own.task.count) return;
  }
}

// For a call of one token.
template <bool kIsDown>
__global__ void __launch_bounds__(32 * kProductWarps, 2)
    project_one(const __grid_constant__ Batch batch, const __grid_constant__ Division division) {
  if (!kIsDown) await_previous();
  if (kIsDown) release_next();
  const Projection<kIsDown> own{batch, division};
  if (!own.start()) return await_previous();
  const Stack stack = own.stack();
  const int first = own.task.first;
  const bool writes = threadIdx.y == 0 && !own.is_up && int(lane()) < stack.tiles * kTileRows;
  const float2 biases = writes ? own.biases(lane()) : float2{};
  float* to = own.output(first);
  multiply_token(stack, false, [&](int span, float (&value)[8]) {
    const float* const x = kIsDown ? static_cast<const float*>(batch.hidden) + first * division.columns
                                   : static_cast<const float*>(batch.x);
    kIsDown ? await_previous() : release_next();  // So that down's loads come after gate's.
    read_quads(DType::kFloat32, x, column_in_span(span, stack.columns), value);
  });
  if (!writes) return;
#pragma unroll 1
  for (int done = 1;; to = own.output(first + done++)) {  // A token may name an expert more than once.
    own.write(stack, 0, lane(), biases, to);
    if (done == own.task.count) return;
  }
}

}  // namespace

template <bool kIsDown, bool kOneToken>
void launch_projection(const Batch& batch, const Division& division, dim3 blocks, Queue queue) {
  Launch launch{blocks, division.threads(), queue, size_t(division.shared_bytes)};
  if constexpr (kOneToken) {
    launch(project_one<kIsDown>, batch, division);
  } else {
    launch(project<kIsDown>, batch, division);
  }
}

}  // namespace jmo
