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
__global__ void top_k(const float* scores, int columns, int k, int32_t* ids, float* softmax) {
  const int lane = threadIdx.x;
  const size_t row = blockIdx.x;
  uint32_t key[kPerLane];
#pragma unroll
  for (int i = 0; i < kPerLane; ++i)
    key[i] = i * 32 + lane < columns ? to_key(scores[row * columns + i * 32 + lane]) : 0;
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
  if (lane < k) ids[row * k + lane] = my_id, softmax[row * k + lane] = weight / total;
}

}  // namespace

void launch_top_k(const float* scores, int rows, int columns, int k, int32_t* ids, float* softmax,
                  cudaStream_t stream) {
  if (columns > 1024 || k > 32 || k > columns) throw Error("cannot choose ", k, " of ", columns, " in one warp");
  Launch{dim3(rows), 32, stream}(columns <= 256 ? top_k<8> : top_k<32>, scores, columns, k, ids, softmax);
}

}  // namespace jmo
