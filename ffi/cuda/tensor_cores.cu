// The grouped GEMM for prompts. An expert meets few tokens, so reading its weights is the limit: they go from memory
// straight to registers, as the tall operand of mma.m16n8k16, and the tokens come through the L1 cache.
//
// A thread loads eight consecutive columns where the instruction expects two pairs. That permutes the columns, which
// does no harm because x is loaded the same way.
#include "cuda/dot.cuh"
#include "cuda/kernels.h"
#include "cuda/mma.cuh"

namespace jmo {
namespace {

constexpr int kWarps = 4, kGroups = kTileTokens / 8;

// float16 ends at 65,504, which a hidden value can pass where the output does not.
template <DType kType>
constexpr float kHiddenScale = kType == DType::kFloat16 ? 16.f : 1.f;

// The eight weights as four pairs of 16-bit floats.
template <Format kFormat>
__device__ __forceinline__ uint4 as_pairs(const Fragment<kFormat>& fragment) {
  if constexpr (is_packed(kFormat)) {
    uint32_t pair[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) pair[i] = pack<DType::kBFloat16>(fragment[2 * i], fragment[2 * i + 1]);
    return {pair[0], pair[1], pair[2], pair[3]};
  } else {
    return {fragment.word[0], fragment.word[1], fragment.word[2], fragment.word[3]};
  }
}

// Two tiles of 16 rows times kUsed groups of 8 tokens. `row` holds this thread's two rows of each tile, and `x_row` the
// row of x for its token of each group.
template <Format kFormat, int kUsed, DType kType = tensor_core_dtype(kFormat)>
__device__ __forceinline__ void multiply(const Row (&row)[4], int columns, const uint16_t* x,
                                         const uint32_t (&x_row)[kGroups], float (&sum)[2][kGroups][4]) {
  const int mine = threadIdx.x % 4 * 8;
  Fragment<kFormat> next[2][4];
  const auto load = [&](int k) {
#pragma unroll
    for (int i = 0; i < 8; ++i) next[i % 2][i / 2].load(row[i / 2], k + i % 2 * 32 + mine);
  };
  load(0);
  for (int k = 0; k < columns; k += 64) {
    uint4 weight[2][4];
#pragma unroll
    for (int i = 0; i < 8; ++i) weight[i / 4][i % 4] = as_pairs(next[i / 4][i % 4]);
    if (k + 64 < columns) load(k + 64);
#pragma unroll
    for (int i = 0; i < 2 * kUsed; ++i) {
      const int half = i / kUsed, group = i % kUsed;
      const uint4 b = __ldg(reinterpret_cast<const uint4*>(x + size_t(x_row[group]) * columns + k + half * 32 + mine));
#pragma unroll
      for (int tile = 0; tile < 2; ++tile) {
        const uint4 top = weight[half][2 * tile], bottom = weight[half][2 * tile + 1];
        mma<kType>(sum[tile][group], top.x, bottom.x, top.y, bottom.y, b.x, b.y);
        mma<kType>(sum[tile][group], top.z, bottom.z, top.w, bottom.w, b.z, b.w);
      }
    }
  }
}

// For gate and up, a warp's two tiles are the same 16 rows of each. For down, they are 32 neighbouring rows.
template <Format kFormat, bool kIsDown, DType kType = tensor_core_dtype(kFormat)>
__global__ void __launch_bounds__(32 * kWarps, 3) grouped_gemm(const __grid_constant__ Batch batch) {
  const Task task = batch.tasks[blockIdx.y];
  const Part parts[2] = {kIsDown ? kDown : kGate, kIsDown ? kDown : kUp};
  const Matrix matrix[2] = {batch.shape.known<kFormat>().matrix(parts[0], task.part[parts[0]]),
                            batch.shape.known<kFormat>().matrix(parts[1], task.part[parts[1]])};
  const int lane = threadIdx.x % 32, warp = blockIdx.x * kWarps + threadIdx.x / 32, rows = matrix[0].rows;
  const int top = warp * (kIsDown ? 32 : 16) + lane / 4, second = top + (kIsDown ? 16 : 0);
  if (top >= rows) return;

  uint32_t x_row[kGroups];
#pragma unroll
  for (int group = 0; group < kGroups; ++group) {
    const uint32_t at = task.first + min(group * 8 + lane / 4, task.count - 1);
    x_row[group] = kIsDown ? at : batch.order[at] / batch.top_k;
  }
  const Row row[4] = {matrix[0].row(top), matrix[0].row(top + 8), matrix[1].row(second), matrix[1].row(second + 8)};
  const auto* x = static_cast<const uint16_t*>(kIsDown ? batch.hidden : batch.x);
  float sum[2][kGroups][4] = {};
  if (task.count <= 16) {
    multiply<kFormat, 2>(row, matrix[0].columns, x, x_row, sum);
  } else if (task.count <= 32) {
    multiply<kFormat, 4>(row, matrix[0].columns, x, x_row, sum);
  } else {
    multiply<kFormat, kGroups>(row, matrix[0].columns, x, x_row, sum);
  }

#pragma unroll
  for (int i = 0; i < 4 * kGroups; ++i) {
    const int group = i / 4, j = i % 4, token = group * 8 + lane % 4 * 2 + j % 2, below = j / 2 * 8;
    if (token >= task.count) continue;
    const size_t at = task.first + token;
    if constexpr (kIsDown) {
      float* y = batch.y + size_t(batch.order[at]) * rows;
      y[top + below] = matrix[0].with_bias(top + below, sum[0][group][j] * kHiddenScale<kType>);
      y[second + below] = matrix[0].with_bias(second + below, sum[1][group][j] * kHiddenScale<kType>);
    } else {
      const float hidden = batch.shape.activation(matrix[0].with_bias(top + below, sum[0][group][j]),
                                                  matrix[1].with_bias(top + below, sum[1][group][j]));
      write_rounded(kType, batch.hidden, at * rows + top + below, hidden * (1 / kHiddenScale<kType>));
    }
  }
}

template <Format kFormat>
void launch(const Batch& batch, int tasks, cudaStream_t stream) {
  const auto blocks = [](int rows, int per_warp) { return (rows / per_warp + kWarps - 1) / kWarps; };
  Launch{dim3(blocks(batch.shape.padded_width(), 16), tasks), 32 * kWarps, stream}(grouped_gemm<kFormat, false>, batch);
  Launch{dim3(blocks(batch.shape.padded_hidden(), 32), tasks), 32 * kWarps, stream}(grouped_gemm<kFormat, true>, batch);
}

}  // namespace

void launch_tensor_cores(const Batch& batch, int tasks, cudaStream_t stream) {
  with_format(batch.shape.format, [&](auto format) {
    if constexpr (format() != Format::kFloat32) launch<format()>(batch, tasks, stream);
  });
}

}  // namespace jmo
