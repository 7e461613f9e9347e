// A decode step of a gated delta net in one kernel, where XLA needs many. ops/delta_heads.py states the rule.
#include "cuda/dense.h"
#include "cuda/recurrence.cuh"
#include "cuda/warp.cuh"

namespace jmo {
namespace {

constexpr int kSize = 128, kWarps = 16, kRows = kSize / kWarps;
// The layout of what a head keeps of a draft in Drafts::pending: the convolution's inputs for its query, key and value;
// its correction; and its decay, or one for each key column.
constexpr int kKeptCorrection = 3 * kSize, kKeptDecay = 4 * kSize;
__host__ __device__ constexpr int kept_columns(bool by_column) { return kKeptDecay + 4 + (by_column ? kSize : 0); }

__device__ __forceinline__ float dot(float4 a, float4 b) { return a.x * b.x + a.y * b.y + a.z * b.z + a.w * b.w; }

__host__ __device__ int channels_of(const DeltaStep& step) { return (2 * step.key_heads + step.heads) * kSize; }

// A row has the channels, each head's output gates, and then every head's beta and time step.
__device__ __forceinline__ const float* projected_row(const DeltaStep& step, int sequence) {
  return step.projected + size_t(sequence) * step.stride;
}

// A block takes one value head of one sequence, and a warp holds kRows rows of that head's state in registers. For the
// convolution, each 128 threads take one vector: the query, the key, the value or the output's gates.
//
// Before the wait it loads the state and replays the accepted drafts. It then takes the sequence's entries in order.
// For each, the warps sum their rows' products with the key and the query, warp 0 makes the correction and the output,
// and all update their rows. The state is stored after the first entry only; see drafts.h.
template <DType kDType, bool kIsBatch, bool kByColumn>
__global__ void __launch_bounds__(kWarps * 32, 1) recall(const __grid_constant__ DeltaStep step) {
  __shared__ float4 convolved_in_turn[2][3][32];  // query, key, value
  __shared__ float4 partial[kWarps][2][32], corrections[32], gates[32];
  __shared__ float row_decays[kSize];
  const int first = blockIdx.y, head = blockIdx.x, heads = step.heads, channels = channels_of(step);
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, vector = threadIdx.x / kSize,
            column = threadIdx.x % kSize;
  if (!kIsBatch) release_next();  // With one token, the next kernel's early loads save more than they cost here.
  const int state = step.rows[first];
  const StepEntry entry = step.drafts.entry(first);
  if (state < 0) {
    await_previous();
    if (vector == 0) write_rounded(kDType, step.output, (size_t(first) * heads + head) * kSize + column, 0);
    return;
  }
  if (kIsBatch && entry.offset) return;  // The block of its sequence's first entry takes it.

  float4* memory =
      reinterpret_cast<float4*>(step.memory) + ((size_t(state) * heads + head) * kSize + warp * kRows) * 32;
  float4 row[kRows];
#pragma unroll
  for (int r = 0; r < kRows; ++r) row[r] = memory[r * 32 + lane];
  const float step_bias = step.step_bias[kByColumn ? head * kSize + column : head], rate = expf(step.log_rate[head]);
  const float norm = read_as_float(kDType, step.norm, column);
  // The fourth vector is the output's gates.
  const int at = vector < 2 ? vector * step.key_heads + head / (heads / step.key_heads) : 2 * step.key_heads + head;
  const int window_columns = 3 * heads * kSize, own = (3 * head + min(vector, 2)) * kSize + column;
  Convolution<kDType> convolve(step.window + size_t(state) * (step.taps - 1) * window_columns + own, window_columns,
                               step.convolution, at * kSize + column, step.taps);
  const auto kept = [&](int draft) { return step.drafts.kept(state, draft) + head * kept_columns(kByColumn); };

  if (entry.accepted) {  // Their corrections are known, so a replay needs no sums.
    static_assert(kMostDrafts < kWarps);
    float* const decays = &partial[kMostDrafts][0][0].x;
    if (!kByColumn && threadIdx.x < entry.accepted) decays[threadIdx.x] = kept(threadIdx.x)[kKeptDecay];
#pragma unroll 1
    for (int draft = 0; draft < entry.accepted; ++draft) {
      const float value = kept(draft)[threadIdx.x], result = vector < 3 ? convolve(value) : value;
      if (vector % 2) (&partial[draft][vector / 2][0].x)[column] = result;  // the key, and the correction
    }
    __syncthreads();
#pragma unroll 1
    for (int draft = 0; draft < entry.accepted; ++draft) {
      const float* const key = &partial[draft][0][0].x + warp * kRows;
#pragma unroll
      for (int r = 0; r < kRows; ++r) {
        const float decay = kByColumn ? kept(draft)[kKeptDecay + warp * kRows + r] : decays[draft];
        row[r] = plus(key[r], partial[draft][1][lane], scaled(decay, row[r]));
      }
    }
  }
  await_previous();

  const auto inputs_of = [&](int token) {
    const float *projected = projected_row(step, first + token), *scalars = projected + channels + heads * kSize + head;
    if constexpr (kByColumn) {
      const size_t apart = (size_t(first + token) * heads + head) * kSize + column;
      const float* const latest = vector < 3 ? projected + at * kSize + column : step.gates + apart;
      return float3{*latest, projected[channels + head], step.steps[apart]};
    }
    return float3{projected[(vector < 3 ? at * kSize : channels + head * kSize) + column], scalars[0], scalars[heads]};
  };
  const int last = kIsBatch ? entry.following : 0;
  float3 next = inputs_of(0);
#pragma unroll 1
  for (int token = 0; token <= last; ++token) {
    const float latest = next.x, beta_logit = next.y, step_logit = next.z;
    if (token < last) next = inputs_of(token + 1);
    auto& convolved = convolved_in_turn[token % 2];  // Other warps may still be reading the last token's key.
    if (vector < 3) {
      reinterpret_cast<float*>(convolved)[threadIdx.x] = convolve(latest);
      if (token == 0) convolve.store();
      if (token) kept(token - 1)[threadIdx.x] = latest;
    } else {
      reinterpret_cast<float*>(gates)[column] = norm * ((step.sigmoid_gate ? 1 : latest) * sigmoid(latest));
      if constexpr (kByColumn) {
        row_decays[column] = expf(log_decay_of(step_logit + step_bias, rate, step.lower_bound));
        if (token) kept(token - 1)[kKeptDecay + column] = row_decays[column];
      }
    }
    __syncthreads();

    if (token == 0) release_next();  // In a batch, any sooner and the next kernel's loads would delay those above.
    const float beta = sigmoid(beta_logit), decay = expf(log_decay_of(step_logit + step_bias, rate, 0));
    const float4 queries = convolved[0][lane], keys = convolved[1][lane];
    const float query_scale = rsqrtf((warp_sum(dot(queries, queries)) + 1e-6f) * kSize);
    const float key_scale = rsqrtf(warp_sum(dot(keys, keys)) + 1e-6f);
    const float *query = &convolved[0][0].x + warp * kRows, *key = &convolved[1][0].x + warp * kRows;
    float4 recalled{}, read{};
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      row[r] = scaled(kByColumn ? row_decays[warp * kRows + r] : decay, row[r]);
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
      if (token) reinterpret_cast<float4*>(kept(token - 1) + kKeptCorrection)[lane] = correction;
      if (!kByColumn && token && lane == 0) kept(token - 1)[kKeptDecay] = decay;
      read = scaled(query_scale, plus(warp_sum(dot(queries, keys)), correction, read));
      read = scaled(rsqrtf(warp_sum(dot(read, read)) / kSize + step.epsilon), read);
      const float value[4] = {read.x, read.y, read.z, read.w}, *gate = &gates[lane].x;
      const size_t output = (size_t(first + token) * heads + head) * kSize + 4 * lane;
#pragma unroll
      for (int j = 0; j < 4; ++j) write_rounded(kDType, step.output, output + j, value[j] * gate[j]);
    }
    __syncthreads();
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      row[r] = plus(key[r], corrections[lane], row[r]);
      if (token == 0) memory[r * 32 + lane] = row[r];
    }
  }
}

}  // namespace

void launch_delta_step(const DeltaStep& step, Queue queue) {
  check_taps(step.taps);
  check_drafts(step.drafts, step.heads * kept_columns(step.steps));
  const Launch launch{dim3(step.heads, step.batch), kWarps * 32, queue};
  with_dtype(step.dtype, [&](auto dtype) {
    if (step.steps) return launch(step.batch > 1 ? recall<dtype(), true, true> : recall<dtype(), false, true>, step);
    launch(step.batch > 1 ? recall<dtype(), true, false> : recall<dtype(), false, false>, step);
  });
}

}  // namespace jmo
