#include "core/arithmetic.h"
#include "cuda/dense.h"
#include "cuda/warp.cuh"

namespace jmo {
namespace {

// Orders floats as unsigned numbers, keeping zero free to mean "taken".
__device__ __forceinline__ uint32_t to_key(float score) {
  const uint32_t bits = to_bits(score);
  return max(bits >> 31 ? ~bits : bits | 0x80000000, 1u);
}

__device__ __forceinline__ float from_key(uint32_t key) { return from_bits(key >> 31 ? key & 0x7fffffff : ~key); }

// One warp to a row.
template <int kPerLane>
__global__ void top_k(const __grid_constant__ TopK top) {
  const int lane = threadIdx.x, k = top.k;
  const size_t row = blockIdx.x;
  const int32_t given = top.choices && lane < k ? top.choices[row * top.choices_stride + lane] : TopK::kOwnChoice;
  uint32_t key[kPerLane];
#pragma unroll
  for (int i = 0; i < kPerLane; ++i)
    key[i] = i * 32 + lane < top.columns ? to_key(top.scores[row * top.stride + i * 32 + lane]) : 0;
  uint32_t my_id = 0, my_key = 0;
  for (int rank = 0; rank < k; ++rank) {
    uint32_t best = 0, id = 0;
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      if (key[i] > best) best = key[i], id = i * 32 + lane;
    }
    const uint32_t winner = __reduce_max_sync(~0u, best), chosen = __reduce_min_sync(~0u, best == winner ? id : ~0u);
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      if (i * 32 + lane == chosen) key[i] = 0;
    }
    if (lane == rank) my_id = chosen, my_key = winner;
  }
  const float highest = from_key(__shfl_sync(~0u, my_key, 0));
  const float weight = lane < k ? expf(from_key(my_key) - highest) : 0.f;
  const float total = warp_sum(weight);
  if (lane >= k) return;
  top.ids[row * k + lane] = given == TopK::kOwnChoice ? my_id : given;
  top.softmax[row * k + lane] = weight / total;
}

}  // namespace

void launch_top_k(const TopK& top, cudaStream_t stream) {
  if (top.columns > 1024 || top.k > 32 || top.k > top.columns)
    throw Error("cannot choose ", top.k, " of ", top.columns, " in one warp");
  Launch{dim3(top.rows), 32, stream}(top.columns <= 256 ? top_k<8> : top_k<32>, top);
}

}  // namespace jmo
