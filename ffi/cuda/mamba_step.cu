// A decode step of Mamba-2 in three kernels, where XLA needs a loop of many: convolve, recall and normalize. Each waits
// for the one before. ops/mamba.py states the recurrence. In the first two, the blocks of a sequence's first entry also
// take its drafts; see drafts.h.
#include "cuda/dense.h"
#include "cuda/recurrence.cuh"
#include "cuda/warp.cuh"

namespace jmo {
namespace {

constexpr int kThreads = 256, kRowsAtOnce = 8;

__device__ __forceinline__ float* replayed_row(const MambaStep& step, size_t entry, int draft) {
  return step.replayed + (entry * step.drafts.most + draft) * step.channels();
}

// The causal convolution and SiLU of x, B and C. A thread takes one channel of one sequence: first the accepted drafts
// of the last step, and then this step's entries.
template <DType kDType>
__global__ void __launch_bounds__(kThreads) convolve(const __grid_constant__ MambaStep step) {
  release_next();
  const size_t first = blockIdx.y;
  const int channel = blockIdx.x * kThreads + threadIdx.x, channels = step.channels(), state = step.rows[first];
  const StepEntry entry = step.drafts.entry(first);
  if (state < 0 || entry.offset || channel >= channels) return await_previous();
  float* const window = step.window + size_t(state) * (step.taps - 1) * channels + channel;
  Convolution<kDType> convolution(window, channels, step.convolution, channel, step.taps);
  const float bias = step.convolution_bias ? read_as_float(kDType, step.convolution_bias, channel) : 0;
  await_previous();
  const int column = step.width() + channel;
  for (int draft = 0; draft < entry.accepted; ++draft)
    replayed_row(step, first, draft)[channel] = convolution(step.drafts.kept(state, draft)[column], bias);
  for (int token = 0; token <= entry.following; ++token) {
    const float latest = step.projected[(first + token) * step.stride + column];
    step.scratch[(first + token) * channels + channel] = convolution(latest, bias);
    if (token == 0) convolution.store();
    if (token) step.drafts.kept(state, token - 1)[column] = latest;
  }
}

// Updates the SSM's state, reads it with C, and gates the result. A block takes one head of one sequence. A thread has
// four columns of every blockDim.y-th row of the state, and the rows' sums meet in shared memory. The result overwrites
// x in `scratch`.
__global__ void __launch_bounds__(kThreads) recall(const __grid_constant__ MambaStep step) {
  extern __shared__ float4 partial[];  // [tokens, kThreads]
  release_next();
  const int first = blockIdx.y, head = blockIdx.x, state = step.rows[first], quads = blockDim.x, size = step.state_size;
  const StepEntry entry = step.drafts.entry(first);
  if (state < 0 || entry.offset) return await_previous();
  float4* const memory = reinterpret_cast<float4*>(step.memory) + (size_t(state) * step.heads + head) * size * quads;
  for (int row = threadIdx.y; row < size; row += blockDim.y) prefetch_to_l2(memory + row * quads + threadIdx.x);
  const float rate = expf(step.log_rate[head]), step_bias = step.step_bias[head], skip = step.skip[head];
  const int own = head * step.head_size + 4 * threadIdx.x, step_column = step.width() + step.channels() + head;
  const int b_column = step.width() + head / (step.heads / step.groups) * size;
  for (int token = 0; token <= entry.following; ++token) partial[token * kThreads + thread_index()] = {};
  await_previous();

  // The accepted drafts are the tokens before 0.
  const auto projected_of = [&](int token) -> const float* {
    return token < 0 ? step.drafts.kept(state, token + entry.accepted)
                     : step.projected + size_t(first + token) * step.stride;
  };
  const auto convolved_of = [&](int token) {
    return token < 0 ? replayed_row(step, first, token + entry.accepted)
                     : step.scratch + size_t(first + token) * step.channels();
  };
  for (int top = threadIdx.y; top < size; top += kRowsAtOnce * blockDim.y) {
    const auto row_at = [&](int i) { return top + i * blockDim.y < size ? top + i * blockDim.y : top; };
    float4 rows[kRowsAtOnce];
#pragma unroll
    for (int i = 0; i < kRowsAtOnce; ++i) rows[i] = memory[row_at(i) * quads + threadIdx.x];
#pragma unroll 1
    for (int token = -entry.accepted; token <= entry.following; ++token) {
      const float *const convolved = convolved_of(token), *const b = convolved + b_column;
      const float4 x{convolved[own], convolved[own + 1], convolved[own + 2], convolved[own + 3]};
      float writes[kRowsAtOnce], reads[kRowsAtOnce];
#pragma unroll
      for (int i = 0; i < kRowsAtOnce; ++i) writes[i] = b[row_at(i)], reads[i] = b[step.groups * size + row_at(i)];
      const float time_step = softplus(projected_of(token)[step_column] + step_bias), decay = expf(-rate * time_step);
      float4& sum = partial[max(token, 0) * kThreads + thread_index()];
      float4 read = sum;
#pragma unroll
      for (int i = 0; i < kRowsAtOnce; ++i) {
        if (top + i * blockDim.y >= size) break;
        rows[i] = plus(writes[i] * time_step, x, scaled(decay, rows[i]));
        if (token == 0) memory[row_at(i) * quads + threadIdx.x] = rows[i];
        read = plus(reads[i], rows[i], read);
      }
      if (token >= 0) sum = read;
    }
  }
  __syncthreads();
  for (int token = threadIdx.y; token <= entry.following; token += blockDim.y) {
    const float4* const parts = partial + token * kThreads + threadIdx.x;
    float4 read = parts[0];
    for (int other = 1; other < blockDim.y; ++other) read = plus(1, parts[other * quads], read);
    float* const x = convolved_of(token) + own;
    read = plus(skip, {x[0], x[1], x[2], x[3]}, read);
    const float value[4] = {read.x, read.y, read.z, read.w}, *projected = projected_of(token), *gate = projected + own;
#pragma unroll
    for (int j = 0; j < 4; ++j) x[j] = value[j] * gate[j] * sigmoid(gate[j]);
    if (token && threadIdx.x == 0) step.drafts.kept(state, token - 1)[step_column] = projected[step_column];
  }
}

// The RMS norm of the result. A block takes one group's columns of one entry.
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
  check_drafts(step.drafts, step.width() + step.channels() + step.heads);
  const size_t partial_bytes = std::min(step.batch, 1 + step.drafts.most) * kThreads * sizeof(float4);
  with_dtype(step.dtype, [&](auto dtype) {
    Launch{dim3(channel_blocks, step.batch), kThreads, queue}(convolve<dtype()>, step);
    Launch{dim3(step.heads, step.batch), dim3(quads, kThreads / quads), queue.overlapping(), partial_bytes}(recall,
                                                                                                            step);
    Launch{dim3(step.groups, step.batch), kThreads, queue.overlapping()}(normalize<dtype()>, step);
  });
}

}  // namespace jmo
