// A dense layer with a plain 16-bit matrix, for a decode step. Reading the matrix is the limit, so a block takes only
// eight rows, and its 16 warps share their columns with many loads in flight. Each token is a row of the mma, so its
// bits do not depend on the others. The warps' sums are added in order, through shared memory.
//
// As in tensor_cores.cu, a thread loads eight consecutive columns of the matrix and of x, which permutes both alike.
#include "cuda/dense.h"
#include "cuda/dot.cuh"
#include "cuda/mma.cuh"
#include "protocol/call.h"

namespace jmo {
namespace {

constexpr int kWarps = 16, kRows = 8, kInFlight = 4;

// Eight columns of x. With kWide, x is float32, and is rounded here so that no separate kernel has to convert it.
template <DType kType, bool kWide>
__device__ __forceinline__ uint4 read_x(const void* x, int index) {
  if constexpr (kWide) {
    const float4 low = __ldca(static_cast<const float4*>(x) + index / 4);
    const float4 high = __ldca(static_cast<const float4*>(x) + index / 4 + 1);
    return {pack<kType>(low.x, low.y), pack<kType>(low.z, low.w), pack<kType>(high.x, high.y),
            pack<kType>(high.z, high.w)};
  } else {
    return __ldca(static_cast<const uint4*>(x) + index / 8);
  }
}

// kGroups counts groups of eight tokens. `runs` is the `groups` of launch_grouped_linear, or 1. The first weights are
// loaded before the wait. An `independent` layer does not wait for x, so its first block waits at the end; see Queue.
template <DType kType, int kGroups, bool kWide>
__global__ void __launch_bounds__(32 * kWarps, 2) multiply(const __grid_constant__ Linear linear, int runs) {
  __shared__ float partial[kWarps][8 * kGroups][kRows];
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, rows = linear.matrix.band[0].rows,
            columns = linear.matrix.columns();
  const char* row = linear.matrix.band[0].start + size_t(min(blockIdx.x * kRows + lane / 4, rows - 1)) * columns * 2;
  release_next();
  for (int k = kInFlight * kWarps * 32 + (warp * 4 + lane % 4) * 64; k < columns; k += kWarps * 4 * 64) {
    prefetch_to_l2(row + 2 * k);
  }
  const int run = runs > 1 ? blockIdx.x / (gridDim.x / runs) : 0;
  float sum[4] = {};
  for (int k = warp * 64 + lane % 4 * 8; k < columns; k += kInFlight * kWarps * 32) {
    const auto column = [&](int i) { return k + i / 2 * kWarps * 64 + i % 2 * 32; };
    Fragment<kType> weight[kInFlight] = {};
    uint4 x[kInFlight][2] = {};
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (column(i) < columns) weight[i].load(row, column(i));
    }
    if (!linear.independent) await_previous();
#pragma unroll
    for (int i = 0; i < kInFlight * kGroups; ++i) {
      const int token = i / kInFlight * 8 + lane / 4, at = column(i % kInFlight);
      if (token < linear.tokens && at < columns) {
        x[i % kInFlight][i / kInFlight] = read_x<kType, kWide>(linear.x, (token * runs + run) * columns + at);
      }
    }
    __syncwarp();  // Or the compiler saves registers by loading each fragment just before its product.
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      mma<kType>(sum, x[i][0].x, x[i][1].x, x[i][0].y, x[i][1].y, weight[i].word[0], weight[i].word[1]);
      mma<kType>(sum, x[i][0].z, x[i][1].z, x[i][0].w, x[i][1].w, weight[i].word[2], weight[i].word[3]);
    }
  }
#pragma unroll
  for (int i = 0; i < 2 * kGroups; ++i) partial[warp][i / 2 * 8 + lane / 4][lane % 4 * 2 + i % 2] = sum[i];
  __syncthreads();
  const int token = threadIdx.x / kRows, offset = threadIdx.x % kRows, r = blockIdx.x * kRows + offset;
  if (token >= linear.tokens || r >= rows) return;
  float total = 0;
#pragma unroll
  for (int w = 0; w < kWarps; ++w) total += partial[w][token][offset];
  linear.y[size_t(token) * rows + r] = linear.with_bias(r, total);
  if (linear.independent && blockIdx.x == 0) await_previous();
}

void launch_plain(const Linear& linear, int runs, Queue queue) {
  const DType own = linear.matrix.band[0].format.dtype();
  const bool is_wide = linear.x_dtype == DType::kFloat32;
  if (linear.tokens > kExactTokens || size_of(own) != 2 || !(is_wide || linear.x_dtype == own)) {
    throw Error("the dense kernel takes up to ", kExactTokens, " tokens in a 16-bit dtype");
  }
  const Launch launch{dim3((linear.matrix.rows() + kRows - 1) / kRows), 32 * kWarps, queue, 0, linear.matrix.bytes()};
  with_dtype(own, [&](auto dtype) {
    if constexpr (dtype() != DType::kFloat32) {
      if (is_wide)
        return launch(linear.tokens <= 8 ? multiply<dtype(), 1, true> : multiply<dtype(), 2, true>, linear, runs);
      launch(linear.tokens <= 8 ? multiply<dtype(), 1, false> : multiply<dtype(), 2, false>, linear, runs);
    }
  });
}

}  // namespace

void launch_grouped_linear(const Linear& linear, int groups, Queue queue) {
  if (linear.matrix.count > 1 || linear.matrix.rows() % (groups * Bands::kRowStep))
    throw Error("the dense kernels take no ", groups, " groups in ", linear.matrix.rows(), " rows");
  if (linear.matrix.band[0].format.tiled) return launch_tiled_linear(linear, {}, {}, queue, nullptr, groups);
  launch_plain(linear, groups, queue);
}

void launch_linear(const Linear& linear, const LowRank& adapter, const AddNorm& norm, Queue queue) {
  if (linear.matrix.band[0].format.tiled) return launch_tiled_linear(linear, adapter, norm, queue);
  launch_plain(linear, 1, launch_first(norm, queue));
  if (adapter.rank) launch_low_rank(linear, adapter, queue.overlapping());
}

}  // namespace jmo
