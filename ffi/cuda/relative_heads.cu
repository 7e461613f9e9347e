// Inkling's attention inputs for a decode step: queries and keys clipped in length, and each query's biases by
// distance. See ops/relative_heads.py.
#include "cuda/looped.h"
#include "cuda/warp.cuh"

namespace jmo {
namespace {

constexpr int kSize = RelativeHeads::kSize, kMostRelativeSize = RelativeHeads::kMostRelativeSize;

// The factor that clips a vector's length to `longest`, given the sum of its squares.
__device__ __forceinline__ float shortening(const RelativeHeads& h, float squares, float longest) {
  return fminf(longest / (sqrtf(squares) + h.epsilon), 1);
}

// A block takes one query with its gates, or one key with its value.
__device__ __forceinline__ void prepare_head(const RelativeHeads& h, int token, int head, float gain) {
  const bool is_query = head < h.heads;
  const int at = (is_query ? head : head - h.heads) * kSize + threadIdx.x;
  const int queries = h.heads * kSize, keys = h.kv_heads * kSize;
  const float scale = is_query ? read_as_float(h.dtype, h.query_scale, at) : 1;
  await_previous();
  const float* const own = h.own + token * h.stride;
  const float x = scale * (is_query ? own[at] : h.keys[token * keys + at]);
  const float other = is_query ? own[queries + at] : h.values[token * keys + at];
  float* const to = h.projected + token * 2 * (queries + keys);
  const float shortened = x * shortening(h, block_sum(x * x, threadIdx.x / 32, kSize / 32), h.longest);
  to[is_query ? at : queries + at] = is_query ? shortened * gain : shortened;
  to[(is_query ? queries + 2 * keys : queries + keys) + at] = other;
}

// A block takes kSize distances of one head. Each of its warps makes the relative vector for itself.
__device__ __forceinline__ void make_biases(const RelativeHeads& h, int token, int head, int distance, float gain) {
  const int at = head * h.relative_size + lane();
  const bool is_real = int(lane()) < h.relative_size;
  const float scale = is_real ? read_as_float(h.dtype, h.relative_scale, at) : 0;
  float table[kMostRelativeSize] = {};
#pragma unroll
  for (int i = 0; i < kMostRelativeSize; ++i) {
    if (i < h.relative_size && distance < h.reach) table[i] = read_as_float(h.dtype, h.table, i * h.reach + distance);
  }
  await_previous();
  const float* const relative = h.own + token * h.stride + 2 * h.heads * kSize;
  float x = is_real ? relative[at] * scale : 0, sum = 0;
  x = x * shortening(h, warp_sum(x * x), h.longest_relative) * gain;
#pragma unroll
  for (int i = 0; i < kMostRelativeSize; ++i) sum = fmaf(__shfl_sync(~0u, x, i), table[i], sum);
  const size_t row = token * h.heads + head;
  if (distance < h.reach) h.biases[row * h.reach + distance] = sum;
  if (distance == 0) h.sinks[row] = relative[h.heads * h.relative_size + head];
}

// blockIdx.y picks a token. The first blocks each prepare one head, and the rest make biases. No block reads what
// another writes.
__global__ void __launch_bounds__(kSize) relative_heads(const __grid_constant__ RelativeHeads h) {
  release_next();
  const int token = blockIdx.y, block = int(blockIdx.x) - h.heads - h.kv_heads;
  const float gain = 1 + h.growth * logf(fmaxf(float(h.positions[token] + 1) / h.floor, 1));
  if (block < 0) return prepare_head(h, token, blockIdx.x, gain);
  make_biases(h, token, block % h.heads, block / h.heads * kSize + threadIdx.x, gain);
}

}  // namespace

void launch_relative_heads(const RelativeHeads& h, Queue queue) {
  if (h.relative_size > kMostRelativeSize) throw Error("the biases' kernel takes no vectors of ", h.relative_size);
  const int blocks = h.heads + h.kv_heads + h.heads * ((h.reach + kSize - 1) / kSize);
  Launch{dim3(blocks, h.tokens), kSize, queue}(relative_heads, h);
}

}  // namespace jmo
