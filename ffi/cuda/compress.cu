// Pools a group of tokens into one cache entry, for a decode step; see ops/compress.py.
//
// A block takes one token, and a thread one column of the entry. Every block appends its token to its sequence's ring.
// If the token ends a group, the block then pools that group by an online softmax in each column, kAtOnce tokens at a
// time. It reads this step's tokens from `projected`, since other blocks may still be writing them to the ring.
#include "cuda/compressed.h"
#include "cuda/warp.cuh"

namespace jmo {
namespace {

constexpr int kMostSize = 512, kAtOnce = 8;

// A layer norm over the block's columns, for each of kAtOnce tokens.
__device__ __forceinline__ void normalize(float (&values)[kAtOnce], float scale, float shift, float epsilon) {
  float sums[kAtOnce];
#pragma unroll
  for (int i = 0; i < kAtOnce; ++i) sums[i] = values[i];
  block_sums(sums);
#pragma unroll
  for (int i = 0; i < kAtOnce; ++i) values[i] -= sums[i] / blockDim.x, sums[i] = values[i] * values[i];
  block_sums(sums);
#pragma unroll
  for (int i = 0; i < kAtOnce; ++i) values[i] = fmaf(values[i] * rsqrtf(sums[i] / blockDim.x + epsilon), scale, shift);
}

__global__ void __launch_bounds__(kMostSize) compress(const __grid_constant__ Compress a) {
  release_next();
  const int token = blockIdx.x, column = threadIdx.x, size = blockDim.x, stride = 2 * a.width;
  const int row = a.rows[token], position = a.positions[token], slot = a.slots[token];
  if (row < 0) return await_previous();
  int in_step = 0;  // how many tokens of its sequence come before it in this step
  while (in_step < token && a.rows[token - in_step - 1] == row) ++in_step;
  const int span = a.width / size * a.group, turned = column - (size - a.rotated);
  char* const entry =
      slot < 0 ? nullptr : a.pages.page(slot / a.pages.rows) + a.pages.offset_of(0, slot % a.pages.rows);
  const float scale = read_as_float(a.pages.dtype, a.norm, column);
  const float shift = a.norm_bias ? read_as_float(a.pages.dtype, a.norm_bias, column) : 0;
  const float2 turn =
      turned < 0 ? float2{} : reinterpret_cast<const float2*>(a.turns)[(token * a.rotated + turned) / 2];
  float* const ring = a.recent + size_t(row) * a.capacity * stride;
  const float* const own = a.projected + size_t(token) * stride;
  await_previous();

#pragma unroll 4
  for (int at = column; at < stride; at += size) ring[position % a.capacity * stride + at] = own[at];
  if (!entry) return;
  float peak = -INFINITY, total = 0, sum = 0;
#pragma unroll 1
  for (int first = max(span - 1 - position, 0); first < span; first += kAtOnce) {
    float values[kAtOnce], gates[kAtOnce], next = peak;
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const int member = min(first + i, span - 1), back = span - 1 - member, at = member / a.group * size + column;
      const float* const from = back <= in_step ? own - back * stride : ring + (position - back) % a.capacity * stride;
      values[i] = from[at], gates[i] = from[a.width + at] + a.position_bias[member % a.group * a.width + at];
    }
    if (a.norm_bias) normalize(values, scale, shift, a.epsilon);
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) next = fmaxf(next, gates[i]);
    const float kept = expf(peak - next);
    peak = next, total *= kept, sum *= kept;
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const float weight = first + i < span ? expf(gates[i] - peak) : 0;
      total += weight, sum = fmaf(weight, values[i], sum);
    }
  }
  float x = sum / total;
  if (!a.norm_bias) x *= rsqrtf(block_sum(x * x, column / 32, size / 32) / size + a.epsilon) * scale;
  const float other = __shfl_xor_sync(~0u, x, 1);
  write_rounded(a.pages.dtype, entry, column, turned < 0 ? x : x * turn.x + (column % 2 ? other : -other) * turn.y);
}

}  // namespace

void launch_compress(const Compress& a, Queue queue) {
  const int size = a.pages.columns;
  if (size % 32 || size > kMostSize || a.pages.block) throw Error("the pooling kernel takes no entries of ", size);
  Launch{dim3(a.tokens), dim3(size), queue}(compress, a);
}

}  // namespace jmo
