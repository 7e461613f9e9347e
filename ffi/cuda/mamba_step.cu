// One token of Mamba-2 in three kernels, where XLA needs a loop of many.
#include "cuda/dense.h"
#include "cuda/recurrence.cuh"
#include "cuda/warp.cuh"

namespace jmo {
namespace {

constexpr int kThreads = 256, kRowsAtOnce = 8;

// A thread takes one channel.
template <DType kDType>
__global__ void __launch_bounds__(kThreads) convolve(const __grid_constant__ MambaStep step) {
  release_next();
  const size_t sequence = blockIdx.y;
  const int channel = blockIdx.x * kThreads + threadIdx.x, channels = step.channels(), state = step.rows[sequence];
  if (state < 0 || channel >= channels) return await_previous();
  float* const window = step.window + size_t(state) * (step.taps - 1) * channels + channel;
  const Convolution<kDType> convolution(window, channels, step.convolution, channel, step.taps);
  const float bias = step.convolution_bias ? read_as_float(kDType, step.convolution_bias, channel) : 0;
  await_previous();
  const float latest = step.projected[sequence * step.stride + step.width() + channel];
  step.scratch[sequence * channels + channel] = convolution(latest, bias);
}

// A block takes one head. A thread has four columns of every blockDim.y-th row of its memory.
__global__ void __launch_bounds__(kThreads) recall(const __grid_constant__ MambaStep step) {
  __shared__ float4 partial[kThreads];
  release_next();
  const size_t sequence = blockIdx.y;
  const int head = blockIdx.x, state = step.rows[sequence], quads = blockDim.x, size = step.state_size;
  if (state < 0) return await_previous();
  float4* const memory = reinterpret_cast<float4*>(step.memory) + (size_t(state) * step.heads + head) * size * quads;
  for (int row = threadIdx.y; row < size; row += blockDim.y) prefetch_to_l2(memory + row * quads + threadIdx.x);
  const float rate = expf(step.log_rate[head]), step_bias = step.step_bias[head], skip = step.skip[head];
  await_previous();

  const float* const projected = step.projected + sequence * step.stride;
  float* const convolved = step.scratch + sequence * step.channels();
  float* const own = convolved + head * step.head_size + 4 * threadIdx.x;
  const float* const b = convolved + step.width() + head / (step.heads / step.groups) * size;
  const float* const c = b + step.groups * size;
  const float4 x{own[0], own[1], own[2], own[3]};
  const float time_step = softplus(projected[step.width() + step.channels() + head] + step_bias);
  const float decay = expf(-rate * time_step);
  float4 read{};
  for (int first = threadIdx.y; first < size; first += kRowsAtOnce * blockDim.y) {
    float4 before[kRowsAtOnce];
    float writes[kRowsAtOnce], reads[kRowsAtOnce];
#pragma unroll
    for (int i = 0; i < kRowsAtOnce; ++i) {
      const int row = first + i * blockDim.y < size ? first + i * blockDim.y : first;
      before[i] = memory[row * quads + threadIdx.x], writes[i] = b[row], reads[i] = c[row];
    }
#pragma unroll
    for (int i = 0; i < kRowsAtOnce; ++i) {
      const int row = first + i * blockDim.y;
      if (row >= size) break;
      const float4 after = plus(writes[i] * time_step, x, scaled(decay, before[i]));
      memory[row * quads + threadIdx.x] = after;
      read = plus(reads[i], after, read);
    }
  }
  partial[thread_index()] = read;
  __syncthreads();
  if (threadIdx.y) return;
  for (int other = 1; other < blockDim.y; ++other) read = plus(1, partial[other * quads + threadIdx.x], read);
  read = plus(skip, x, read);
  const float value[4] = {read.x, read.y, read.z, read.w}, *gate = projected + (own - convolved);
#pragma unroll
  for (int j = 0; j < 4; ++j) own[j] = value[j] * gate[j] * sigmoid(gate[j]);
}

// A block takes one group's columns.
template <DType kDType>
__global__ void __launch_bounds__(kThreads) normalize(const __grid_constant__ MambaStep step) {
  release_next();
  const size_t sequence = blockIdx.y;
  const int columns = step.width() / step.groups, first = blockIdx.x * columns;
  const float* const gated = step.scratch + sequence * step.channels() + first;
  const bool real = step.rows[sequence] >= 0;
  await_previous();
  float squares = 0;
  for (int i = threadIdx.x; i < columns; i += kThreads) squares = fmaf(gated[i], gated[i], squares);
  const float gain = rsqrtf(block_sum(squares, threadIdx.x / 32, kThreads / 32) / columns + step.epsilon);
  for (int i = threadIdx.x; i < columns; i += kThreads) {
    const float value = real ? gated[i] * gain * read_as_float(kDType, step.norm, first + i) : 0;
    write_rounded(kDType, step.output, sequence * step.width() + first + i, value);
  }
}

}  // namespace

void launch_mamba_step(const MambaStep& step, Queue queue) {
  check_taps(step.taps);
  const int quads = step.head_size / 4, channel_blocks = (step.channels() + kThreads - 1) / kThreads;
  if (step.head_size % 4 || quads > kThreads)
    throw Error("Mamba's kernel takes no heads of ", step.head_size, " columns");
  with_dtype(step.dtype, [&](auto dtype) {
    Launch{dim3(channel_blocks, step.batch), kThreads, queue}(convolve<dtype()>, step);
    Launch{dim3(step.heads, step.batch), dim3(quads, kThreads / quads), queue.overlapping()}(recall, step);
    Launch{dim3(step.groups, step.batch), kThreads, queue.overlapping()}(normalize<dtype()>, step);
  });
}

}  // namespace jmo
