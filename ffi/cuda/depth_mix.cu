// Attention over depth for a decode step: a softmax over the slots of the residual stream. See ops/depth_mix.py.
//
// Without messages it is one kernel, attend_slots. With them, three more mix each message in through a low-rank gate.
// Each kernel waits for the one before it. blockIdx.y is the token in all four, so a token's bits do not depend on the
// others.
#include "cuda/eights.cuh"
#include "cuda/looped.h"

namespace jmo {
namespace {

constexpr int kMostThreads = 1024, kThreads = 256, kMostSources = DepthMix::kMostSources;
constexpr DType kFloat = DType::kFloat32;

// A thread's eight columns of one token's rows. Past their end it has zeros, and only takes part in the barriers.
struct Columns {
  const DepthMix& m;
  const size_t token = blockIdx.y;
  const int first = 8 * threadIdx.x;

  __device__ __forceinline__ Eight read(DType dtype, const void* array, size_t row) const {
    return first < m.hidden ? Eight::read(dtype, array, row * m.hidden + first) : Eight{};
  }
  __device__ __forceinline__ void write(const Eight& values, DType dtype, void* array, size_t row) const {
    if (first < m.hidden) values.write(dtype, array, row * m.hidden + first);
  }

  // One slot of x, with the pending term applied if it is that term's slot.
  __device__ __forceinline__ Eight slot(int index) const {
    Eight own = read(kFloat, m.x, token * m.slots + index);
    if (index != m.slot) return own;
    const Eight term = read(kFloat, m.term, token);
#pragma unroll
    for (int i = 0; i < 8; ++i) own.at[i] = m.replaces ? term.at[i] : own.at[i] + term.at[i];
    return own;
  }

  // The sum of the slots' RMS norms, weighted by a softmax of their products with the query. It has barriers.
  __device__ __forceinline__ Eight attend(const Eight& query, const DepthMix::Slots& slots) const {
    float sums[2 * kMostSources] = {};  // each slot's squares, and its product with the query
#pragma unroll
    for (int s = 0; s < kMostSources; ++s) {
      if (s >= slots.count) continue;
      const Eight own = slot(slots.at[s]);
      sums[2 * s] = own.dot(own), sums[2 * s + 1] = own.dot(query);
    }
    block_sums(sums);
    float peak = -INFINITY, total = 0;
#pragma unroll
    for (int s = 0; s < kMostSources; ++s) {
      sums[2 * s] = rsqrtf(sums[2 * s] / m.hidden + m.slot_epsilon);
      sums[2 * s + 1] *= sums[2 * s] * rsqrtf(m.hidden);
      if (s < slots.count) peak = fmaxf(peak, sums[2 * s + 1]);
    }
    Eight mixed{};
#pragma unroll
    for (int s = 0; s < kMostSources; ++s) {
      if (s >= slots.count) continue;
      const float weight = expf(sums[2 * s + 1] - peak);
      const Eight own = slot(slots.at[s]);
      total += weight;
#pragma unroll
      for (int i = 0; i < 8; ++i) mixed.at[i] = fmaf(weight * sums[2 * s], own.at[i], mixed.at[i]);
    }
#pragma unroll
    for (int i = 0; i < 8; ++i) mixed.at[i] /= total;
    return mixed;
  }

  __device__ __forceinline__ Eight normalized(Eight values) const {
    float squares[] = {values.dot(values)};
    block_sums(squares);
    const float gain = rsqrtf(squares[0] / m.hidden + m.epsilon);
#pragma unroll
    for (int i = 0; i < 8; ++i) values.at[i] *= gain;
    return values;
  }

  __device__ __forceinline__ void write_output(int output, const Eight& values, const Eight& scale) const {
    Eight normed = normalized(values);
#pragma unroll
    for (int i = 0; i < 8; ++i) normed.at[i] *= scale.at[i];
    write(normed, m.dtype, m.output[output], token);
  }
};

// The first blocks each attend for one output, the next ones for any messages, and the last ones each copy one slot to
// `total`. A thread has eight columns.
__global__ void __launch_bounds__(kMostThreads) attend_slots(const __grid_constant__ DepthMix m) {
  release_next();
  const Columns own{m};
  const int output = blockIdx.x % m.outputs, mixing = m.messages.count ? 2 * m.outputs : m.outputs;
  if (const int slot = int(blockIdx.x) - mixing; slot >= 0) {
    await_previous();
    return own.write(own.slot(slot), kFloat, m.total, own.token * m.slots + slot);
  }
  const bool is_message = int(blockIdx.x) >= m.outputs;
  const float* const queries = is_message ? m.message_queries : m.queries;
  const Eight query = queries ? own.read(kFloat, queries, is_message ? output : output % m.queries_given) : Eight{};
  const Eight scale = own.read(m.dtype, m.norms, output % m.norms_given);
  await_previous();
  const Eight mixed = queries ? own.attend(query, is_message ? m.messages : m.sources) : own.slot(m.sources.at[0]);
  if (!m.messages.count) return own.write_output(output, mixed, scale);
  const size_t row = (own.token * m.outputs + output) * 2 + is_message;
  own.write(mixed, kFloat, m.pairs, row);
  own.write(own.normalized(mixed), m.dtype, m.normed_pairs, row);
}

// Multiplies each output and its message, both normed, by the gate's matrix `down`. A block takes one row of that.
__global__ void __launch_bounds__(kThreads) project_pairs(const __grid_constant__ DepthMix m) {
  release_next();
  const size_t row = blockIdx.x, pair = blockIdx.y * m.outputs + row / m.rank, columns = 2 * m.hidden;
  const char* const weights = static_cast<const char*>(m.down) + row * columns * size_of(m.dtype);
  for (int at = 128 * threadIdx.x; at < columns * size_of(m.dtype); at += 128 * kThreads) prefetch_to_l2(weights + at);
  await_previous();
  float sum = 0;
  for (int first = 8 * threadIdx.x; first < columns; first += 8 * kThreads)
    sum += Eight::read(m.dtype, weights, first).dot(Eight::read(m.dtype, m.normed_pairs, pair * columns + first));
  sum = block_sum(sum, threadIdx.x / 32, kThreads / 32);
  if (threadIdx.x == 0) write_rounded(m.dtype, m.inner, pair * m.rank + row % m.rank, sum);
}

// Computes the two gates from `inner`, and mixes each message into its output. Eight threads take one column of one
// output, and overwrite that output in `pairs`.
__global__ void __launch_bounds__(kThreads) admit_messages(const __grid_constant__ DepthMix m) {
  release_next();
  const int index = blockIdx.x * (kThreads / 8) + threadIdx.x / 8, last = m.outputs * m.hidden - 1;
  const size_t row = min(index, last), pair = blockIdx.y * m.outputs + row / m.hidden;
  prefetch_to_l2(static_cast<const char*>(threadIdx.x % 2 ? m.forget : m.admit) + row * m.rank * size_of(m.dtype));
  await_previous();
  float forget = 0, admit = 0;
  for (int first = threadIdx.x % 8 * 8; first < m.rank; first += 64) {
    const Eight inner = Eight::read(m.dtype, m.inner, pair * m.rank + first);
    forget += inner.dot(Eight::read(m.dtype, m.forget, row * m.rank + first));
    admit += inner.dot(Eight::read(m.dtype, m.admit, row * m.rank + first));
  }
#pragma unroll
  for (int distance = 1; distance < 8; distance *= 2)
    forget += __shfl_xor_sync(~0u, forget, distance), admit += __shfl_xor_sync(~0u, admit, distance);
  if (threadIdx.x % 8 || index > last) return;
  float* const own = m.pairs + pair * 2 * m.hidden + row % m.hidden;
  *own = (1 - tanhf(forget)) * *own + tanhf(admit) * own[m.hidden];
}

// The final RMS norm. A block takes one output.
__global__ void __launch_bounds__(kMostThreads) normalize_outputs(const __grid_constant__ DepthMix m) {
  release_next();
  const Columns own{m};
  const int output = blockIdx.x;
  const Eight scale = own.read(m.dtype, m.norms, output % m.norms_given);
  await_previous();
  own.write_output(output, own.read(kFloat, m.pairs, (own.token * m.outputs + output) * 2), scale);
}

}  // namespace

void launch_depth_mix(const DepthMix& m, Queue queue) {
  if (m.hidden % 8 || m.hidden > 8 * kMostThreads || m.rank % 8)
    throw Error("the slots' kernels take no rows of ", m.hidden, " columns, or gates of rank ", m.rank);
  const int threads = (m.hidden / 8 + 31) / 32 * 32;
  const int blocks = m.outputs * (m.messages.count ? 2 : 1) + (m.total ? m.slots : 0);
  Launch{dim3(blocks, m.tokens), dim3(threads), queue}(attend_slots, m);
  if (!m.messages.count) return;
  const int gating = (8 * m.outputs * m.hidden + kThreads - 1) / kThreads;
  Launch{dim3(m.outputs * m.rank, m.tokens), kThreads, queue.overlapping()}(project_pairs, m);
  Launch{dim3(gating, m.tokens), kThreads, queue.overlapping()}(admit_messages, m);
  Launch{dim3(m.outputs, m.tokens), dim3(threads), queue.overlapping()}(normalize_outputs, m);
}

}  // namespace jmo
