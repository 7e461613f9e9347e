// A dense layer for a chunk of prompts, in 16 bits. Each result is summed along its columns in order by one warp, so a
// token's bits do not depend on its place in the chunk. cuBLAS does not promise that, and cannot skip empty segments.
//
// A block takes two segments. Each of its warps decodes 16 rows into registers, as the tall operand of the products.
#include "cuda/cells.cuh"
#include "cuda/chunk.h"
#include "cuda/warpgroup.cuh"
#include "workers/pages.h"

namespace jmo {
namespace {

constexpr int kBlockSegments = 2, kTokens = kBlockSegments * kPageTokens, kStages = 3;
constexpr int kWords = kChunkColumns / 8, kSteps = kChunkColumns / 16;  // of a row's chunk: 16 bytes, and one product
constexpr int kPanelWords = kPageTokens * kWords, kStageWords = kBlockSegments * kPanelWords;
constexpr int kXBytes = kStages * kStageWords * sizeof(uint4);
constexpr int kFewWarps = 4, kMostWarps = 8, kPlainCellColumns = 2 * kChunkColumns;

struct Grid {
  const int32_t* counts;
  int first_block[kMostBands + 1];  // A band has blocks of its own.
  CellSizes cells;
  int groups;
};

// See `describe_panel`. It also keeps ldmatrix free of conflicts.
__device__ __forceinline__ uint4* in_panel(uint4* panel, int row, int word) {
  return panel + row * kWords + (word ^ (row & 7));
}

// Both readers copy a cell of the warp's rows to its own shared memory, and give a thread two neighbouring rows.
using ChunkWeights = uint4[kSteps];

template <DType kType>
class PlainReader {
 public:
  static constexpr int kColumns = kPlainCellColumns;

  __device__ __forceinline__ PlainReader(const Matrix& matrix, int top, char* memory, CellSizes)
      : row_(matrix.row(min(top + int(lane()) / 2, matrix.rows - 1))),
        columns_(matrix.columns),
        panels_(reinterpret_cast<uint4*>(memory)) {}

  __device__ __forceinline__ bool starts_cell(int column) const { return column % kColumns == 0; }

  __device__ __forceinline__ void start(int column) const {
    const int row = lane() / 4 + lane() / 2 % 2 * 8, half = lane() % 2;
#pragma unroll
    for (int i = 0; i < kColumns / 16; ++i) {
      const int word = 2 * i + half;
      if (column + 8 * word < columns_)
        copy_async(in_panel(panel(8 * word), row, word % kWords), row_ + 2 * (column + 8 * word), true);
    }
    if (const int ahead = column + 3 * kColumns + half * kChunkColumns; ahead < columns_)
      prefetch_to_l2(row_ + 2 * ahead);
  }

  __device__ __forceinline__ void open(int) {}

  __device__ __forceinline__ void read(int column, ChunkWeights& to) const {
#pragma unroll
    for (int step = 0; step < kSteps; ++step)
      to[step] = load_matrices(in_panel(panel(column), lane() % 16, 2 * step + lane() / 16));
  }

 private:
  __device__ __forceinline__ uint4* panel(int column) const {
    return panels_ + column % kColumns / kChunkColumns * kTileRows * kWords;
  }

  const char* const row_;
  const int columns_;
  uint4* const panels_;
};

template <DType kType>
class TileReader {
 public:
  __device__ __forceinline__ TileReader(const Matrix& matrix, int top, char* memory, CellSizes sizes)
      : tile_(matrix.tile(min(top, matrix.rows - 1) / kTileRows)), memory_(memory), stored_bytes_(sizes.stored) {}

  __device__ __forceinline__ bool starts_cell(int column) const { return within(column) == 0; }

  __device__ __forceinline__ void start(int column) const {
    start_copy(tile_.cell(column), stored_bytes_, memory_);
    const int each = tile_.cell_columns();
    prefetch(tile_, column + (column ? 2 : 1) * each, min(column + 3 * each, tile_.columns));
  }

  __device__ __forceinline__ void open(int column) {
    cell_ = {{tile_.format, min(tile_.cell_columns(), tile_.columns - column), memory_}};
    cell_.open(reinterpret_cast<float*>(memory_ + stored_bytes_));
  }

  __device__ __forceinline__ void read(int column, ChunkWeights& to) const {
    with_code(unknown(tile_.format).code, [&](auto code) {
      const unsigned first = (within(column) & -kChunkColumns) | 2 * (unknown(lane()) % 4);
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        float low[2][2], high[2][2];
        cell_.weights<decltype(code)::value>(first | 16 * step, low);
        cell_.weights<decltype(code)::value>(first | 16 * step | 8, high);
        to[step] = {pack<kType>(low[0][0], low[0][1]), pack<kType>(low[1][0], low[1][1]),
                    pack<kType>(high[0][0], high[0][1]), pack<kType>(high[1][0], high[1][1])};
      }
    });
  }

 private:
  __device__ __forceinline__ int within(int column) const { return column & (tile_.cell_columns() - 1); }

  const Tile tile_;
  char* const memory_;
  const int stored_bytes_;
  WarpCell cell_;
};

using Sums = float[kTokens / 8][4];

// With the first kCount segments of a stage.
template <DType kType, int kCount>
__device__ __forceinline__ void add_chunk(ChunkWeights& weights, uint4* stage, Sums& sums) {
  if constexpr (kHasWarpgroups) {
    const uint64_t x = describe_panel(stage);
#pragma unroll
    for (uint4& own : weights) pin(own);
    run_products(sums, [&] {
#pragma unroll
      for (int i = 0; i < kSteps * kCount; ++i) {
        const int step = i / kCount, segment = i % kCount;
        start_panel_product<kType, false>(sums + 8 * segment, weights[step], x + segment * kPanelWords + 2 * step);
      }
    });
  } else {
#pragma unroll
    for (int i = 0; i < kSteps * kCount * kPageTokens / 16; ++i) {
      const int step = i / (kCount * kPageTokens / 16), group = i % (kCount * kPageTokens / 16);
      const uint4 a = weights[step];
      const uint4 x =
          load_matrices(in_panel(stage, 16 * group + lane() % 8 + lane() / 16 * 8, 2 * step + lane() / 8 % 2));
      mma<kType>(sums[2 * group], a.x, a.y, a.z, a.w, x.x, x.y);
      mma<kType>(sums[2 * group + 1], a.x, a.y, a.z, a.w, x.z, x.w);
    }
  }
}

// `rows` is how many of the thread's two exist, from `row` on.
__device__ __forceinline__ void write_sums(const Linear& linear, const Sums& sums, int first_token, int tokens, int row,
                                           int rows) {
  if (rows <= 0) return;
  const int stride = linear.matrix.rows();
  const float2 bias{linear.with_bias(row, 0), linear.with_bias(row + (rows > 1), 0)};
  const bool in_pairs = rows > 1 && (stride | row) % 2 == 0;
#pragma unroll
  for (int i = 0; i < kTokens / 4; ++i) {
    if (i / 2 * 8 >= tokens) break;
    float* const y = linear.y + size_t(first_token + i / 2 * 8 + 2 * quarter() + i % 2) * stride + row;
    const float2 pair{sums[i / 2][i % 2] + bias.x, sums[i / 2][2 + i % 2] + bias.y};
    if (in_pairs) {
      *reinterpret_cast<float2*>(y) = pair;
    } else {
      y[0] = pair.x;
      if (rows > 1) y[1] = pair.y;
    }
  }
}

template <DType kType, template <DType> class Reader>
__global__ void __launch_bounds__(32 * kMostWarps, 2)
    multiply_chunk(const __grid_constant__ Linear linear, const __grid_constant__ Grid grid) {
  extern __shared__ __align__(1024) uint4 stages[];
  const int first_token = blockIdx.x * kTokens, columns = linear.matrix.columns();
  const int counts[kBlockSegments] = {
      grid.counts[blockIdx.x * kBlockSegments],
      first_token + kPageTokens < linear.tokens ? grid.counts[blockIdx.x * kBlockSegments + 1] : 0};
  if (!counts[0] && !counts[1]) return;
  const int tokens = counts[1] ? kTokens : kPageTokens;

  int band = 0;
  while (blockIdx.y >= grid.first_block[band + 1]) ++band;
  const Matrix& matrix = linear.matrix.band[band];
  const int warp = threadIdx.x / 32,
            top = ((blockIdx.y - grid.first_block[band]) * (blockDim.x / 32) + warp) * kTileRows;
  char* const own = reinterpret_cast<char*>(stages) + kXBytes + warp * (grid.cells.stored + grid.cells.scales);
  Reader<kType> reader(matrix, top, own, grid.cells);

  // Padding loads as zeros.
  const int word = threadIdx.x % kWords, stride = grid.groups * columns / 8;
  const int first_word = blockIdx.y / (gridDim.y / grid.groups) * columns / 8 + word;
  const uint4* const x = static_cast<const uint4*>(linear.x) + size_t(first_token) * stride + first_word;
  const auto start_x = [&](int chunk) {
    uint4* const stage = stages + chunk % kStages * kStageWords;
#pragma unroll 2
    for (int token = threadIdx.x / kWords; token < tokens && chunk * kChunkColumns < columns;
         token += blockDim.x / kWords) {
      const bool real = token < kPageTokens ? token < counts[0] : token - kPageTokens < counts[1];
      copy_async(in_panel(stage, token, word), x + token * stride + chunk * kWords, real);
    }
    commit_copies();
  };

  Sums sums = {};
  reader.start(0), start_x(0), start_x(1);
#pragma unroll 1
  for (int chunk = 0, column = 0; column < columns; ++chunk) {
    if (reader.starts_cell(column)) await_copies_of_warp(), reader.open(column);
    await_earlier_copies_of_thread();
    if constexpr (kHasWarpgroups) publish_panels();
    __syncthreads();  // Every warp has also left the stage that is loaded next.
    start_x(chunk + 2);
    ChunkWeights weights;
    reader.read(column, weights);
    if (column += kChunkColumns; column < columns && reader.starts_cell(column)) __syncwarp(), reader.start(column);
    uint4* const stage = stages + chunk % kStages * kStageWords;
    counts[1] ? add_chunk<kType, 2>(weights, stage, sums) : add_chunk<kType, 1>(weights, stage, sums);
  }
  const int row = top + 2 * row_pair();
  write_sums(linear, sums, first_token, tokens, linear.matrix.top[band] + row, matrix.rows - row);
}

template <template <DType> class Reader>
auto kernel_for(DType dtype) {
  return dtype == DType::kBFloat16 ? multiply_chunk<DType::kBFloat16, Reader> : multiply_chunk<DType::kFloat16, Reader>;
}

}  // namespace

void launch_chunk_linear(const Linear& linear, const int32_t* counts, Queue queue, int groups) {
  constexpr int kRowsThatFillAnH100 = 4096;  // in blocks of kMostWarps
  const Bands& matrix = linear.matrix;
  const bool tiled = matrix.band[0].format.tiled;
  if (size_of(linear.x_dtype) != 2 || linear.tokens % kPageTokens ||
      (!tiled && matrix.band[0].format.dtype() != linear.x_dtype))
    throw Error("a chunk's product takes whole segments in 16 bits");
  if (groups > 1 && (matrix.count > 1 || matrix.rows() % (groups * kMostWarps * kTileRows)))
    throw Error("a chunk's product takes no ", groups, " groups in ", matrix.rows(), " rows");
  Grid grid{.counts = counts, .cells = {.stored = tiled ? 0 : kTileRows * kPlainCellColumns * 2}, .groups = groups};
  for (int b = 0; tiled && b < matrix.count; ++b) grid.cells.include(matrix.band[b].format);
  const auto shared_bytes = [&](int warps) { return kXBytes + warps * (grid.cells.stored + grid.cells.scales); };
  const bool is_tall = matrix.rows() >= device_profile().scaled(kRowsThatFillAnH100);
  const int warps = is_tall && shared_bytes(kMostWarps) <= kSharedBytesOfAnyCard ? kMostWarps : kFewWarps;
  for (int b = 0, rows = warps * kTileRows; b < matrix.count; ++b)
    grid.first_block[b + 1] = grid.first_block[b] + (matrix.band[b].rows + rows - 1) / rows;
  const dim3 blocks((linear.tokens + kTokens - 1) / kTokens, grid.first_block[matrix.count]);
  Launch{blocks, dim3(32 * warps), queue.stream, size_t(shared_bytes(warps))}(
      tiled ? kernel_for<TileReader>(linear.x_dtype) : kernel_for<PlainReader>(linear.x_dtype), linear, grid);
}

}  // namespace jmo
