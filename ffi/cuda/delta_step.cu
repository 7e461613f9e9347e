// One token of a gated delta net in one kernel, where XLA needs several.
#include "cuda/dense.h"
#include "cuda/warp.cuh"

namespace jmo {
namespace {

constexpr int kSize = 128, kTaps = 4, kShared = 2, kWarps = 16, kRows = kSize / kWarps;

__device__ __forceinline__ float sigmoid(float x) { return 1 / (1 + expf(-x)); }
__device__ __forceinline__ float dot(float4 a, float4 b) { return a.x * b.x + a.y * b.y + a.z * b.z + a.w * b.w; }
__device__ __forceinline__ float4 scaled(float s, float4 a) { return {s * a.x, s * a.y, s * a.z, s * a.w}; }
__device__ __forceinline__ float4 plus(float s, float4 a, float4 b) {
  return {fmaf(s, a.x, b.x), fmaf(s, a.y, b.y), fmaf(s, a.z, b.z), fmaf(s, a.w, b.w)};
}

// A block takes one key head and its value heads, so that no other touches its part of the window. Each value head has
// kWarps warps, and a warp holds kRows rows of the memory in registers.
template <DType kDType>
__global__ void __launch_bounds__(kShared * kWarps * 32) delta_step(const __grid_constant__ DeltaStep step) {
  __shared__ float4 convolved[2 + kShared][32];  // query, key, values
  __shared__ float4 partial[kShared][kWarps][2][32], corrections[kShared][32], gates[kShared][32];
  const int sequence = blockIdx.y, key_head = blockIdx.x;
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32 % kWarps;
  const int member = threadIdx.x / (32 * kWarps), head = key_head * kShared + member;
  const int heads = step.key_heads * kShared, channels = (2 * step.key_heads + heads) * kSize;
  const float* projected = step.projected + size_t(sequence) * (channels + heads * (kSize + 2));
  const float* scalars = projected + channels + heads * kSize + head;
  const int state = step.rows[sequence];
  if (state < 0) {
    const size_t first = (size_t(sequence) * heads + key_head * kShared) * kSize;
    if (threadIdx.x < kShared * kSize) write_rounded(kDType, step.output, first + threadIdx.x, 0);
    return;
  }

  float4* memory =
      reinterpret_cast<float4*>(step.memory) + ((size_t(state) * heads + head) * kSize + warp * kRows) * 32;
  float4 row[kRows];
#pragma unroll
  for (int r = 0; r < kRows; ++r) row[r] = memory[r * 32 + lane];
  // Asked for now and used after the barrier, so that all of this kernel's loads are in flight together.
  const float beta_logit = scalars[0], step_logit = scalars[heads];
  const float step_bias = step.step_bias[head], log_rate = step.log_rate[head];

  if (const int vector = threadIdx.x / kSize; vector < 2 + kShared) {
    const int at =
        vector < 2 ? vector * step.key_heads + key_head : 2 * step.key_heads + key_head * kShared + vector - 2;
    const int channel = at * kSize + threadIdx.x % kSize;
    float* window = step.window + size_t(state) * (kTaps - 1) * channels + channel;
    const float history[kTaps] = {window[0], window[channels], window[2 * channels], projected[channel]};
    float sum = 0;
#pragma unroll
    for (int tap = 0; tap < kTaps; ++tap) {
      sum = fmaf(history[tap], read_as_float(kDType, step.convolution, channel * kTaps + tap), sum);
    }
    for (int tap = 1; tap < kTaps; ++tap) window[(tap - 1) * channels] = history[tap];
    reinterpret_cast<float*>(convolved)[threadIdx.x] = sum * sigmoid(sum);
  } else if (vector < 2 + 2 * kShared) {
    const int at = threadIdx.x - (2 + kShared) * kSize;
    const float z = projected[channels + key_head * kShared * kSize + at];
    reinterpret_cast<float*>(gates)[at] = read_as_float(kDType, step.norm, at % kSize) * (z * sigmoid(z));
  }
  __syncthreads();

  const float time_step = step_logit + step_bias, beta = sigmoid(beta_logit);
  const float decay = expf(-expf(log_rate) * (fmaxf(time_step, 0) + log1pf(expf(-fabsf(time_step)))));
  const float4 queries = convolved[0][lane], keys = convolved[1][lane];
  const float query_scale = rsqrtf((warp_sum(dot(queries, queries)) + 1e-6f) * kSize);
  const float key_scale = rsqrtf(warp_sum(dot(keys, keys)) + 1e-6f);
  const float *query = &convolved[0][0].x + warp * kRows, *key = &convolved[1][0].x + warp * kRows;
  float4 recalled{}, read{};
#pragma unroll
  for (int r = 0; r < kRows; ++r) {
    row[r] = scaled(decay, row[r]);
    recalled = plus(key[r], row[r], recalled), read = plus(query[r], row[r], read);
  }
  partial[member][warp][0][lane] = recalled, partial[member][warp][1][lane] = read;
  __syncthreads();

  if (warp == 0) {
    for (int w = 1; w < kWarps; ++w) {
      recalled = plus(1, partial[member][w][0][lane], recalled), read = plus(1, partial[member][w][1][lane], read);
    }
    const float4 correction = scaled(beta * key_scale, plus(-key_scale, recalled, convolved[2 + member][lane]));
    corrections[member][lane] = correction;
    read = scaled(query_scale, plus(warp_sum(dot(queries, keys)), correction, read));
    read = scaled(rsqrtf(warp_sum(dot(read, read)) / kSize + step.epsilon), read);
    const float value[4] = {read.x, read.y, read.z, read.w}, *gate = &gates[member][lane].x;
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      write_rounded(kDType, step.output, (size_t(sequence) * heads + head) * kSize + 4 * lane + j, value[j] * gate[j]);
    }
  }
  __syncthreads();
#pragma unroll
  for (int r = 0; r < kRows; ++r) memory[r * 32 + lane] = plus(key[r], corrections[member][lane], row[r]);
}

}  // namespace

void launch_delta_step(const DeltaStep& step, cudaStream_t stream) {
  const Launch launch{dim3(step.key_heads, step.batch), kShared * kWarps * 32, stream};
  with_dtype(step.dtype, [&](auto dtype) { launch(delta_step<dtype()>, step); });
}

}  // namespace jmo
