// One token of a gated delta net in one kernel, where XLA needs many.
#include "cuda/dense.h"
#include "cuda/recurrence.cuh"
#include "cuda/warp.cuh"

namespace jmo {
namespace {

constexpr int kSize = 128, kWarps = 16, kRows = kSize / kWarps;

__device__ __forceinline__ float dot(float4 a, float4 b) { return a.x * b.x + a.y * b.y + a.z * b.z + a.w * b.w; }

__host__ __device__ int channels_of(const DeltaStep& step) { return (2 * step.key_heads + step.heads) * kSize; }

// The channels, each head's output gates, and then every head's beta and time step.
__device__ __forceinline__ const float* projected_row(const DeltaStep& step, int sequence) {
  return step.projected + size_t(sequence) * step.stride;
}

// A block takes one value head, and a warp holds kRows rows of its memory in registers.
template <DType kDType>
__global__ void __launch_bounds__(kWarps * 32, 1) recall(const __grid_constant__ DeltaStep step) {
  __shared__ float4 convolved[3][32];  // query, key, value
  __shared__ float4 partial[kWarps][2][32], corrections[32], gates[32];
  const int sequence = blockIdx.y, head = blockIdx.x, heads = step.heads, channels = channels_of(step);
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, vector = threadIdx.x / kSize,
            column = threadIdx.x % kSize;
  const size_t output = (size_t(sequence) * heads + head) * kSize;
  if (step.batch == 1) release_next();  // For one token, the next matrix gains more than this kernel loses.
  const int state = step.rows[sequence];
  if (state < 0) {
    await_previous();
    if (vector == 0) write_rounded(kDType, step.output, output + column, 0);
    return;
  }

  float4* memory =
      reinterpret_cast<float4*>(step.memory) + ((size_t(state) * heads + head) * kSize + warp * kRows) * 32;
  float4 row[kRows];
#pragma unroll
  for (int r = 0; r < kRows; ++r) row[r] = memory[r * 32 + lane];
  const float step_bias = step.step_bias[head], rate = expf(step.log_rate[head]);
  const float norm = read_as_float(kDType, step.norm, column);
  // The fourth vector is the output's gates.
  const int at = vector < 2 ? vector * step.key_heads + head / (heads / step.key_heads) : 2 * step.key_heads + head;
  const int window_columns = 3 * heads * kSize, own = (3 * head + min(vector, 2)) * kSize + column;
  const Convolution<kDType> convolve(step.window + size_t(state) * (step.taps - 1) * window_columns + own,
                                     window_columns, step.convolution, at * kSize + column, step.taps);
  await_previous();

  const float *projected = projected_row(step, sequence), *scalars = projected + channels + heads * kSize + head;
  const float beta_logit = scalars[0], step_logit = scalars[heads];
  const float latest = projected[(vector < 3 ? at * kSize : channels + head * kSize) + column];
  if (vector < 3) {
    reinterpret_cast<float*>(convolved)[threadIdx.x] = convolve(latest);
  } else {
    reinterpret_cast<float*>(gates)[column] = norm * ((step.sigmoid_gate ? 1 : latest) * sigmoid(latest));
  }
  __syncthreads();

  release_next();  // In a batch, not sooner, or the loads above would queue behind the next matrix.
  const float time_step = step_logit + step_bias, beta = sigmoid(beta_logit);
  const float decay = expf(-rate * softplus(time_step));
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
  partial[warp][0][lane] = recalled, partial[warp][1][lane] = read;
  __syncthreads();

  if (warp == 0) {
    for (int w = 1; w < kWarps; ++w) {
      recalled = plus(1, partial[w][0][lane], recalled), read = plus(1, partial[w][1][lane], read);
    }
    const float4 correction = scaled(beta * key_scale, plus(-key_scale, recalled, convolved[2][lane]));
    corrections[lane] = correction;
    read = scaled(query_scale, plus(warp_sum(dot(queries, keys)), correction, read));
    read = scaled(rsqrtf(warp_sum(dot(read, read)) / kSize + step.epsilon), read);
    const float value[4] = {read.x, read.y, read.z, read.w}, *gate = &gates[lane].x;
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      write_rounded(kDType, step.output, output + 4 * lane + j, value[j] * gate[j]);
    }
  }
  __syncthreads();
#pragma unroll
  for (int r = 0; r < kRows; ++r) memory[r * 32 + lane] = plus(key[r], corrections[lane], row[r]);
}

}  // namespace

void launch_delta_step(const DeltaStep& step, Queue queue) {
  check_taps(step.taps);
  with_dtype(step.dtype,
             [&](auto dtype) { Launch{dim3(step.heads, step.batch), kWarps * 32, queue}(recall<dtype()>, step); });
}

}  // namespace jmo
