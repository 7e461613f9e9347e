// A dense layer for one token. A warp takes a row and asks for all of it at once, so even a small matrix fills the bus.
#include "cuda/dot.cuh"
#include "cuda/kernels.h"
#include "cuda/warp.cuh"

namespace jmo {
namespace {

constexpr int kWarps = 4, kInFlight = 8, kStride = 32 * 8;

template <Format kFormat>
__global__ void __launch_bounds__(32 * kWarps) multiply(const __grid_constant__ Linear linear) {
  const int r = blockIdx.x * kWarps + threadIdx.x / 32, columns = linear.matrix.columns;
  if (r >= linear.matrix.rows) return;
  const Row row{linear.matrix.codes + size_t(r) * columns * 2, nullptr};
  float sum[2] = {};
  for (int k = threadIdx.x % 32 * 8; k < columns; k += kInFlight * kStride) {
    Eight<kFormat> weight[kInFlight] = {}, x[kInFlight] = {};
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (k + i * kStride < columns) weight[i].load(row, k + i * kStride);
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (k + i * kStride >= columns) continue;
      const uint4 words = __ldg(static_cast<const uint4*>(linear.x) + (k + i * kStride) / 8);
      x[i] = {{words.x, words.y, words.z, words.w}, 1};
    }
#pragma unroll
    for (int j = 0; j < 8 * kInFlight; ++j) sum[j % 2] = fmaf(weight[j / 8][j % 8], x[j / 8][j % 8], sum[j % 2]);
  }
  const float total = warp_sum(sum[0] + sum[1]);
  if (threadIdx.x % 32 == 0) write_rounded(linear.y_dtype, linear.y, r, total);
}

}  // namespace

void launch_linear(const Linear& linear, cudaStream_t stream) {
  const Format format = linear.matrix.format;
  if (linear.tokens != 1 || format != Format(linear.x_dtype) || size_of(linear.x_dtype) != 2) {
    throw Error("the dense kernel takes one token, in the matrix's 16-bit dtype");
  }
  Launch{dim3((linear.matrix.rows + kWarps - 1) / kWarps), 32 * kWarps, stream}(
      format == Format::kBFloat16 ? multiply<Format::kBFloat16> : multiply<Format::kFloat16>, linear);
}

}  // namespace jmo
