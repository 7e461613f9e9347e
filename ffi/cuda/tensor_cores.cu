// The experts of a prompt with float activations, as a grouped GEMM in 16 bits. An expert has few tokens, so reading
// its weights is the limit. They are the first, 16-row operand of mma.m16n8k16, and the tokens come through the L1
// cache.
//
// A thread loads eight consecutive columns where the instruction expects two pairs. That permutes the columns, which
// does no harm because x is loaded the same way.
#include "cuda/cells.cuh"
#include "cuda/dot.cuh"
#include "cuda/kernels.h"
#include "cuda/mma.cuh"

namespace jmo {
namespace {

constexpr int kWarps = 4, kGroups = kTileTokens / 8;

// The values between up and down are stored divided by this. float16 ends at 65,504, which they can pass even when the
// output does not.
template <DType kType>
constexpr float kHiddenScale = kType == DType::kFloat16 ? 16.f : 1.f;

// Both readers give a chunk's weights as [half of the chunk][the thread's two rows of each tile].
using ChunkWeights = uint4[2][4];

// Plain rows go from memory straight to registers, a chunk ahead.
template <DType kType>
class PlainReader {
 public:
  static constexpr int kRowDistance = 8;  // between a thread's two rows
  __device__ __forceinline__ static int own_row() { return row_pair(); }

  __device__ __forceinline__ PlainReader(const Matrix (&matrix)[2], const int (&top)[2], CellSizes)
      : columns_(matrix[0].columns) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      row_[i] = matrix[i / 2].start + size_t(top[i / 2] + own_row() + i % 2 * kRowDistance) * columns_ * 2;
    }
    load(0);
  }

  __device__ __forceinline__ void read(int k, ChunkWeights& to) {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const uint32_t* word = next_[i / 4][i % 4].word;
      to[i / 4][i % 4] = {word[0], word[1], word[2], word[3]};
    }
    if (k + kChunkColumns < columns_) load(k + kChunkColumns);
  }

 private:
  __device__ __forceinline__ void load(int k) {
#pragma unroll
    for (int i = 0; i < 8; ++i) next_[i % 2][i / 2].load(row_[i / 2], k + i % 2 * 32 + 8 * quarter());
  }

  const int columns_;
  const char* row_[4];
  Fragment<kType> next_[2][4];
};

// Tiles pass through shared memory. A cell's successor is on its way to the L2 cache while it is decoded.
template <DType kType>
class TileReader {
 public:
  static constexpr int kRowDistance = 1;
  __device__ __forceinline__ static int own_row() { return 2 * row_pair(); }

  __device__ __forceinline__ TileReader(const Matrix (&matrix)[2], const int (&top)[2], CellSizes sizes)
      : tile_{matrix[0].tile(top[0] / kTileRows), matrix[1].tile(top[1] / kTileRows)}, sizes_(sizes) {}

  __device__ __forceinline__ void read(int k, ChunkWeights& to) {
    const auto within = [&](int m) { return k & (tile_[m].cell_columns() - 1); };
    if (!within(0) || !within(1)) {
      __syncwarp();
#pragma unroll
      for (int m = 0; m < 2; ++m) {
        if (within(m)) continue;
        const Cell cell = tile_[m].cell(k);
        start_copy(cell, sizes_.stored, memory(m));
        prefetch(tile_[m], k + cell.columns, min(k + 2 * cell.columns, tile_[m].columns));
        cell_[m] = {{cell.format, cell.columns, memory(m)}};
      }
      await_copies_of_warp();
#pragma unroll
      for (int m = 0; m < 2; ++m) {
        if (!within(m)) cell_[m].open(reinterpret_cast<float*>(memory(m) + sizes_.stored));
      }
    }
#pragma unroll
    for (int m = 0; m < 2; ++m) {
      with_code(tile_[m].format.code, [&](auto code) {
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          float low[2][4], high[2][4];
          const unsigned column = (within(m) & -kChunkColumns) | half * 32 | 8 * quarter();
          cell_[m].template weights<decltype(code)::value>(column, low);
          cell_[m].template weights<decltype(code)::value>(column | 4, high);
#pragma unroll
          for (int r = 0; r < 2; ++r) {
            to[half][2 * m + r] = {pack<kType>(low[r][0], low[r][1]), pack<kType>(low[r][2], low[r][3]),
                                   pack<kType>(high[r][0], high[r][1]), pack<kType>(high[r][2], high[r][3])};
          }
        }
      });
    }
  }

 private:
  __device__ __forceinline__ char* memory(int m) const {
    return shared_memory() + (threadIdx.x / 32 * 2 + m) * (sizes_.stored + sizes_.scales);
  }

  const Tile tile_[2];
  const CellSizes sizes_;
  WarpCell cell_[2];
};

// Two tiles of 16 rows times kUsed groups of 8 tokens, for one chunk. `x_row` holds the row of x for this
// thread's token of each group.
template <DType kType, int kUsed>
__device__ __forceinline__ void multiply(const ChunkWeights& weight, int columns, const uint16_t* x,
                                         const uint32_t (&x_row)[kGroups], float (&sum)[2][kGroups][4]) {
#pragma unroll
  for (int i = 0; i < 2 * kUsed; ++i) {
    const int half = i / kUsed, group = i % kUsed;
    const uint4 b = __ldg(reinterpret_cast<const uint4*>(x + size_t(x_row[group]) * columns + half * 32));
#pragma unroll
    for (int tile = 0; tile < 2; ++tile) {
      const uint4 top = weight[half][2 * tile], bottom = weight[half][2 * tile + 1];
      mma<kType>(sum[tile][group], top.x, bottom.x, top.y, bottom.y, b.x, b.y);
      mma<kType>(sum[tile][group], top.z, bottom.z, top.w, bottom.w, b.z, b.w);
    }
  }
}

// blockIdx.y picks a task, and each warp takes two tiles of 16 rows for all its tokens. For gate and up, those are the
// same rows of each side. For down, they are 32 neighbouring rows. Warps share nothing, so there is no barrier.
template <DType kType, class Reader, bool kIsDown>
__global__ void __launch_bounds__(32 * kWarps, 3) grouped_gemm(const __grid_constant__ Batch batch) {
  const Task& task = batch.tasks[blockIdx.y];
  const auto matrix = [&](Part part) {
    return kIsDown ? batch.shape.matrix(kDown, task) : batch.shape.side(part, task.format[part], task);
  };
  const uint32_t count = task.count;
  if (!count) return;
  const int warp = blockIdx.x * kWarps + threadIdx.x / 32, rows = matrix(kGate).rows, columns = matrix(kGate).columns;
  const int top[2] = {warp * (kIsDown ? 32 : 16), kIsDown ? warp * 32 + 16 : warp * 16};
  if (top[0] >= rows) return;

  uint32_t x_row[kGroups];
#pragma unroll
  for (int group = 0; group < kGroups; ++group) {
    const uint32_t at = task.first + min(group * 8 + row_pair(), count - 1);
    x_row[group] = kIsDown ? at : batch.order[at] / batch.top_k;
  }
  const auto* x = static_cast<const uint16_t*>(kIsDown ? batch.hidden : batch.x) + 8 * quarter();
  float sum[2][kGroups][4] = {};
  Reader reader({matrix(kGate), matrix(kUp)}, top, batch.cells);
  const auto with_groups = [&](auto body) {
    if (count <= 16) return body(std::integral_constant<int, 2>{});
    if (count <= 32) return body(std::integral_constant<int, 4>{});
    body(std::integral_constant<int, kGroups>{});
  };
  const auto each_chunk = [&](auto body) {
    for (int k = 0; k < columns; k += kChunkColumns) {
      ChunkWeights weight;
      reader.read(k, weight);
      body([&](auto used) { multiply<kType, decltype(used)::value>(weight, columns, x + k, x_row, sum); });
    }
  };
  // TileReader's code is too long to be repeated for each count of tokens, so there the choice is inside the loop.
  // PlainReader needs a loop for each count, to fit in registers.
  if constexpr (std::is_same_v<Reader, PlainReader<kType>>) {
    with_groups([&](auto used) { each_chunk([&](auto multiply) { multiply(used); }); });
  } else {
    each_chunk(with_groups);
  }

  const Matrix left = matrix(kGate), right = matrix(kUp);
#pragma unroll
  for (int i = 0; i < 4 * kGroups; ++i) {
    const int group = i / 4, j = i % 4, token = group * 8 + quarter() * 2 + j % 2;
    if (token >= count) continue;
    const int below = Reader::own_row() + j / 2 * Reader::kRowDistance, first = top[0] + below, second = top[1] + below;
    const size_t at = task.first + token;
    if (kIsDown) {
      float* y = batch.y + size_t(batch.order[at]) * rows;
      y[first] = left.with_bias(first, sum[0][group][j] * kHiddenScale<kType>);
      y[second] = left.with_bias(second, sum[1][group][j] * kHiddenScale<kType>);
    } else {
      const size_t start = at * task.padded_width;
      const float sides[2] = {left.with_bias(first, sum[0][group][j]), right.with_bias(first, sum[1][group][j])};
      batch.shape.activation.of_sides(first, rows, sides[0], sides[1], [&](int column, float hidden) {
        write_rounded(kType, batch.hidden, start + column, hidden * (1 / kHiddenScale<kType>));
      });
    }
  }
}

template <DType kType, class Reader>
void launch(const Batch& batch, int tasks, size_t shared_bytes, cudaStream_t stream) {
  const auto over = [&](int warps) {
    return Launch{dim3((warps + kWarps - 1) / kWarps, tasks), 32 * kWarps, stream, shared_bytes};
  };
  over(batch.shape.side_rows(batch.shape.padded_width()) / 16)(grouped_gemm<kType, Reader, false>, batch);
  over(batch.shape.padded_hidden() / 32)(grouped_gemm<kType, Reader, true>, batch);
}

template <DType kType>
void launch(const Batch& batch, int tasks, cudaStream_t stream) {
  if (!batch.shape.tiled) return launch<kType, PlainReader<kType>>(batch, tasks, 0, stream);
  launch<kType, TileReader<kType>>(batch, tasks, 2 * kWarps * (batch.cells.stored + batch.cells.scales), stream);
}

}  // namespace

void launch_tensor_cores(const Batch& batch, DType dtype, int tasks, cudaStream_t stream) {
  if (dtype == DType::kBFloat16) return launch<DType::kBFloat16>(batch, tasks, stream);
  launch<DType::kFloat16>(batch, tasks, stream);
}

}  // namespace jmo
