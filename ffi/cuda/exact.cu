// The decode kernels. A record may be in a slot, in staging, or in pinned host memory, where reading it is the upload.
#include "cuda/dot.cuh"
#include "cuda/kernels.h"

namespace jmo {
namespace {

constexpr int kThreads = 128, kPairsPerBlock = kThreads / kThreadsPerRow;

__device__ __forceinline__ int pair_index() { return blockIdx.x * kPairsPerBlock + threadIdx.x / kThreadsPerRow; }

// A pair is one row of gate and the same row of up.
template <DType kType, int kTokens>
__global__ void __launch_bounds__(kThreads) gate_up(const __grid_constant__ Batch batch) {
  await_previous();
  release_next();
  const Task task = batch.tasks[blockIdx.y];
  const Matrix gate = batch.shape.matrix(kGate, task.part[kGate]), up = batch.shape.matrix(kUp, task.part[kUp]);
  const int r = pair_index();
  for (int at = task.first, end = at + task.count; at < end; at += kTokens) {
    const float* x[kTokens];
#pragma unroll
    for (int t = 0; t < kTokens; ++t) {
      const size_t token = kTokens == 1 ? 0 : batch.order[min(at + t, end - 1)] / batch.top_k;
      x[t] = static_cast<const float*>(batch.x) + token * gate.columns;
    }
    float out[kTokens][2];
    dot<kType>({gate.row(r), up.row(r)}, gate.columns, x, end - at, out, [] {});
#pragma unroll
    for (int t = 0; t < kTokens; ++t) {
      if (threadIdx.x % kThreadsPerRow != t || at + t >= end) continue;
      static_cast<float*>(batch.hidden)[size_t(at + t) * gate.rows + r] =
          batch.shape.activation(gate.with_bias(r, out[t][0]), up.with_bias(r, out[t][1]));
    }
  }
}

// A pair is two neighbouring rows. Their first weights load while gate_up is still running.
template <DType kType, int kTokens>
__global__ void __launch_bounds__(kThreads, kTokens == 1 ? 4 : 2) down(const __grid_constant__ Batch batch) {
  release_next();
  const Task task = batch.tasks[blockIdx.y];
  if (!task.count) return await_previous();  // So that the end of this kernel implies the end of the last.
  const Matrix matrix = batch.shape.matrix(kDown, task.part[kDown]);
  const int r = 2 * pair_index();
  for (int at = task.first, end = at + task.count; at < end; at += kTokens) {
    const float* x[kTokens];
    uint32_t choice[kTokens];
#pragma unroll
    for (int t = 0; t < kTokens; ++t) {
      x[t] = static_cast<const float*>(batch.hidden) + size_t(min(at + t, end - 1)) * matrix.columns;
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
}

template <DType kType, int kTokens>
void launch(const Batch& batch, int tasks, bool early, cudaStream_t stream) {
  const int width = batch.shape.padded_width(), hidden = batch.shape.padded_hidden();
  Launch{dim3(width / kPairsPerBlock, tasks), kThreads, stream, early}(gate_up<kType, kTokens>, batch);
  Launch{dim3(hidden / kPairsPerBlock / 2, tasks), kThreads, stream, true}(down<kType, kTokens>, batch);
}

}  // namespace

void launch_exact(const Batch& batch, int tasks, int tokens, bool early, cudaStream_t stream) {
  with_dtype(batch.shape.dtype,
             [&](auto type) { (tokens == 1 ? launch<type(), 1> : launch<type(), 4>)(batch, tasks, early, stream); });
}

}  // namespace jmo
