// The kernels for plain (unpacked) experts that give the CPU's bits: gate_up with the activation, and then down.
// blockIdx.y picks a task, and eight threads share each pair of rows; see dot.cuh. gate_up waits for the previous
// kernel before it releases down. So down may read the tasks and load its weights at once, and waits only before it
// reads `hidden`.
//
// A record may be in a slot, in staging, or in pinned host memory, where reading it is the upload.
#include "cuda/dot.cuh"
#include "cuda/upload.cuh"

namespace jmo {
namespace {

constexpr int kThreads = kDotThreads, kPairsPerBlock = kThreads / kThreadsPerRow;

__device__ __forceinline__ int pair_index() { return blockIdx.x * kPairsPerBlock + threadIdx.x / kThreadsPerRow; }

// A pair is one row of both sides; see Shape::side. Computes it for the choices from `at`, up to kTokens of them.
template <DType kType, int kTokens>
__device__ __forceinline__ void gate_up_pair(const Batch& batch, const Matrix& gate, const Matrix& up, int at, int end,
                                             bool one_token) {
  const int r = pair_index();
  const float* x[kTokens];
#pragma unroll
  for (int t = 0; t < kTokens; ++t) {
    const size_t token = one_token ? 0 : batch.order[min(at + t, end - 1)] / batch.top_k;
    x[t] = static_cast<const float*>(batch.x) + token * gate.columns;
  }
  float out[kTokens][2];
  dot<kType>({gate.row(r), up.row(r)}, gate.columns, x, end - at, out, [] {});
#pragma unroll
  for (int t = 0; t < kTokens; ++t) {
    if (threadIdx.x % kThreadsPerRow != t || at + t >= end) continue;
    float* const hidden = static_cast<float*>(batch.hidden) + size_t(at + t) * batch.shape.padded_width();
    batch.shape.activation.of_sides(r, gate.rows, gate.with_bias(r, out[t][0]), up.with_bias(r, out[t][1]),
                                    [=](int column, float value) { hidden[column] = value; });
  }
}

// A pair is two neighbouring rows. Their first weights load while gate_up is still running.
template <DType kType, int kTokens>
__device__ __forceinline__ void down_pair(const Batch& batch, const Matrix& matrix, int at, int end) {
  const int r = 2 * pair_index();
  const float* x[kTokens];
  uint32_t choice[kTokens];
#pragma unroll
  for (int t = 0; t < kTokens; ++t) {
    x[t] = static_cast<const float*>(batch.hidden) + size_t(min(at + t, end - 1)) * batch.shape.padded_width();
    choice[t] = batch.order[min(at + t, end - 1)];
  }
  float out[kTokens][2];
  dot<kType>({matrix.row(r), matrix.row(r + 1)}, matrix.columns, x, end - at, out, [] { await_previous(); });
#pragma unroll
  for (int t = 0; t < kTokens; ++t) {
    if (threadIdx.x % kThreadsPerRow != t || at + t >= end) continue;
    *reinterpret_cast<float2*>(batch.y + size_t(choice[t]) * matrix.rows + r) = {matrix.with_bias(r, out[t][0]),
                                                                                 matrix.with_bias(r + 1, out[t][1])};
  }
}

// The blocks that a multiprocessor must be able to hold, which bounds their registers. These were the quickest on an
// H100. Zero leaves the choice to nvcc.
constexpr int blocks_at_once(int tokens, Part part) {
  if (part == kDown) return tokens <= 2 ? 4 : 2;
  return tokens == 2 ? 4 : 0;
}

// kTokens choices are multiplied at a time. In a decode batch most experts have only one, and those take the code for
// one token, which keeps more weights in flight.
template <DType kType, int kTokens>
__global__ void __launch_bounds__(kThreads, blocks_at_once(kTokens, kGate))
    gate_up(const __grid_constant__ Batch batch) {
  await_previous();
  release_next();
  const Task task = batch.tasks[blockIdx.y];
  const ptrdiff_t distance = batch.upload_distance ? batch.upload_distance[blockIdx.y] : 0;
  const Matrix gate = batch.shape.side(kGate, Format::plain(kType), task);
  const Matrix up = batch.shape.side(kUp, Format::plain(kType), task);
  if (blockIdx.x * kPairsPerBlock >= gate.rows) return;  // The grid is for the widest layer.
  if (distance) upload_rows(gate, kPairsPerBlock, distance), upload_rows(up, kPairsPerBlock, distance);
  const int end = task.first + task.count;
  if (kTokens == 2 && task.count == 1) return gate_up_pair<kType, 1>(batch, gate, up, task.first, end, false);
  for (int at = task.first; at < end; at += kTokens)
    gate_up_pair<kType, kTokens>(batch, gate, up, at, end, kTokens == 1);
}

template <DType kType, int kTokens>
__global__ void __launch_bounds__(kThreads, blocks_at_once(kTokens, kDown)) down(const __grid_constant__ Batch batch) {
  release_next();
  const Task task = batch.tasks[blockIdx.y];
  const ptrdiff_t distance = batch.upload_distance ? batch.upload_distance[blockIdx.y] : 0;
  if (!task.count) return await_previous();  // Some block must wait; see Queue.
  const Matrix matrix = batch.shape.matrix(kDown, Format::plain(kType), task.padded_width, task.part[kDown]);
  if (distance) upload_rows(matrix, 2 * kPairsPerBlock, distance);
  const int end = task.first + task.count;
  if (kTokens == 2 && task.count == 1) return down_pair<kType, 1>(batch, matrix, task.first, end);
  for (int at = task.first; at < end; at += kTokens) down_pair<kType, kTokens>(batch, matrix, at, end);
}

template <DType kType, int kTokens>
void launch(const Batch& batch, int tasks, Queue queue) {
  const int rows = batch.shape.side_rows(batch.shape.padded_width()), hidden = batch.shape.padded_hidden();
  Launch{dim3(rows / kPairsPerBlock, tasks), kThreads, queue}(gate_up<kType, kTokens>, batch);
  Launch{dim3(hidden / kPairsPerBlock / 2, tasks), kThreads, queue.overlapping()}(down<kType, kTokens>, batch);
}

}  // namespace

void launch_plain_experts(const Batch& batch, int tasks, int tokens, Queue queue) {
  with_dtype(batch.shape.dtype, [&](auto dtype) {
    const auto chosen = tokens == 1              ? launch<dtype(), 1>
                        : tokens <= kExactTokens ? launch<dtype(), 2>
                                                 : launch<dtype(), 4>;
    chosen(batch, tasks, queue);
  });
}

}  // namespace jmo
