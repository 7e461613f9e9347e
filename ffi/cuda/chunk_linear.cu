// A dense layer for a chunk of prompts, in 16 bits. Each result is summed along its columns in order by one warp, so a
// token's bits do not depend on its place in the chunk. cuBLAS does not promise that, and cannot skip empty segments.
//
// blockIdx.x picks two segments, blockIdx.y 16 rows for each warp, and blockIdx.z a split of the columns. The block
// goes along the columns 64 at a time, which the code calls a chunk, as formats/tiles.h does. The tokens pass through
// three stages of shared memory that all warps read. Each warp decodes its own weights into registers, as the first
// operand of mma or wgmma. The kernel does not start early.
#include "cuda/chunk.h"
#include "cuda/common_formats.cuh"
#include "cuda/warpgroup.cuh"
#include "workers/pages.h"

namespace jmo {
namespace {

constexpr int kBlockSegments = 2, kTokens = kBlockSegments * kPageTokens, kStages = 3;
constexpr int kWords = kChunkColumns / 8, kSteps = kChunkColumns / 16;  // of a row's chunk: 16 bytes, and one product
constexpr int kPanelWords = kPageTokens * kWords, kStageWords = kBlockSegments * kPanelWords;
constexpr int kXBytes = kStages * kStageWords * sizeof(uint4);
constexpr int kFewWarps = 4, kMostWarps = 8, kPlainCellColumns = 2 * kChunkColumns;

constexpr int kNumbersBytes = 2 * kMostGroups * kTileRows * sizeof(float);

// What a band's warps would otherwise work out from its format, for every cell.
struct BandSizes {
  int tile_bytes, cell_columns;
  int cell_bytes[2], code_bytes[2];  // of a whole cell, and of a tile's last
};

struct Grid {
  const int32_t* counts;
  int groups, split_columns, warp_bytes;
  int first_block[kMostBands + 1];  // A band has blocks of its own.
  BandSizes sizes[kMostBands];
};

// See `describe_panel`. It also keeps ldmatrix free of conflicts.
__device__ __forceinline__ uint4* in_panel(uint4* panel, int row, int word) {
  return panel + row * kWords + (word ^ (row & 7));
}

// A thread's weights for 64 columns. Both readers copy a cell of the warp's rows to that warp's shared memory with
// start(), prepare it with open() once it has arrived, and give a thread two neighbouring rows with read().
using ChunkWeights = uint4[kSteps];

template <DType kType>
class PlainReader {
 public:
  static constexpr int kColumns = kPlainCellColumns;

  __device__ __forceinline__ PlainReader(const Matrix& matrix, const BandSizes&, int top, int, char* memory)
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

// Few warps run at once here, and a lone one gets a third of a multiprocessor's rate, so every instruction counts.
// open() therefore converts a cell's scales and minimums to one layout, whatever its format: a float of each for every
// row and 16 columns.
template <DType kType>
class TileReader {
 public:
  __device__ __forceinline__ TileReader(const Matrix& matrix, const BandSizes& sizes, int top, int column, char* memory)
      : matrix_(matrix),
        sizes_(sizes),
        next_(matrix.start + size_t(min(top, matrix.rows - 1) / kTileRows) * sizes.tile_bytes +
              column / sizes.cell_columns * sizes.cell_bytes[0]),
        numbers_(reinterpret_cast<float*>(memory)),
        stored_(memory + kNumbersBytes) {
    prefetch_cell(column, 1);
  }

  __device__ __forceinline__ bool starts_cell(int column) const { return within(column) == 0; }

  __device__ __forceinline__ void start(int column) {
    const bool last = column + sizes_.cell_columns >= matrix_.columns;
    const int own = 16 * lane(), bytes = sizes_.cell_bytes[last], codes = sizes_.code_bytes[last];
    const int moved = swizzled(unknown(matrix_.format).code, own) - own;
#pragma unroll 3
    for (int at = own; at < bytes; at += 16 * 32) copy_async(stored_ + at + (at < codes ? moved : 0), next_ + at, true);
    prefetch_cell(column, 2);
    next_ += bytes;
  }

  // A thread takes half the rows, for 16 columns.
  __device__ __forceinline__ void open(int column) const {
    const int columns = min(sizes_.cell_columns, matrix_.columns - column);
    const unsigned own = unknown(lane());
    Several<float, 8> scales{}, minimums{};
    with_format(matrix_.format, true, [&](auto known) __attribute__((always_inline)) {
      const Cell cell{known.format(), unknown(columns), stored_};
      const int group = min(int(own) / 2 * kRunColumns, columns - 1) >> cell.format.group_shift;
      if (cell.groups()) cell.read_scales<8>(group, group + 1, 1, own % 2 * 8, scales.at, minimums.at);
    });
    auto* const planes = reinterpret_cast<Several<float, 8>*>(numbers_);
    planes[own] = scales, planes[32 + own] = minimums;
    __syncwarp();
  }

  __device__ __forceinline__ void read(int column, ChunkWeights& to) const {
    const Format given = unknown(matrix_.format);
    with_code(given.code, [&](auto code) {
      constexpr Code kCode = decltype(code)::value;
      // Except with a codebook, all chunks of a cell have the same layout. Moving the base to this chunk makes the
      // offsets compile-time constants.
      const unsigned chunk = unsigned(within(column)) / kChunkColumns, skipped = has_codebook(kCode) ? 0 : chunk;
      const float* const scales = numbers_ + skipped * kSteps * kTileRows;
      const Format format(kCode, true, given.zero, 4, Number::kFloat32, Number::kFloat32);
      const WarpCell cell{
          {format, 0, stored_ + skipped * chunk_bytes(kCode)}, scales, scales + kMostGroups * kTileRows};
      const unsigned first = (chunk - skipped) * kChunkColumns | 2 * (unknown(lane()) % 4);
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        float low[2][2], high[2][2];
        cell.weights<kCode>(first | 16 * step, low);
        cell.weights<kCode>(first | 16 * step | 8, high);
        to[step] = {pack<kType>(low[0][0], low[0][1]), pack<kType>(low[1][0], low[1][1]),
                    pack<kType>(high[0][0], high[0][1]), pack<kType>(high[1][0], high[1][1])};
      }
    });
  }

 private:
  __device__ __forceinline__ int within(int column) const { return column & (sizes_.cell_columns - 1); }

  // Prefetches into the L2 cache the cell that lies `ahead` cells after the next one.
  __device__ __forceinline__ void prefetch_cell(int column, int ahead) const {
    if (column + ahead * sizes_.cell_columns >= matrix_.columns) return;
#pragma unroll 1
    for (int at = 128 * lane(); at < sizes_.cell_bytes[0]; at += 128 * 32)
      prefetch_to_l2(next_ + ahead * sizes_.cell_bytes[0] + at);
  }

  const Matrix& matrix_;
  const BandSizes& sizes_;
  const char* next_;  // the cell that is copied next
  float* const numbers_;
  char* const stored_;
};

using Sums = float[kTokens / 8][4];

// Multiplies 64 columns of the weights by the first kCount segments of a stage, and adds that to the sums.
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
  const int begin = blockIdx.z * grid.split_columns, end = min(begin + grid.split_columns, columns);
  Reader<kType> reader(matrix, grid.sizes[band], top, begin,
                       reinterpret_cast<char*>(stages) + kXBytes + warp * grid.warp_bytes);

  // Four warps copy a segment. Padding loads as zeros.
  constexpr int kAtOnce = 32 * kFewWarps / kWords;
  const int own_token = threadIdx.x / kWords % kAtOnce, word = threadIdx.x % kWords;
  const int stride = grid.groups * columns / 8;
  const int first_word = blockIdx.y / (gridDim.y / grid.groups) * columns / 8 + word;
  const uint4* const x = static_cast<const uint4*>(linear.x) + size_t(first_token + own_token) * stride + first_word;
  const auto start_x = [&](int chunk) {
    uint4* const to = in_panel(stages + chunk % kStages * kStageWords, own_token, word);
#pragma unroll
    for (int segment = 0; segment < kBlockSegments; ++segment) {
      const bool is_own = blockDim.x == 32 * kFewWarps || warp / kFewWarps == segment;
      if (!is_own || segment * kPageTokens >= tokens || chunk * kChunkColumns >= end) continue;
#pragma unroll
      for (int within = 0; within < kPageTokens; within += kAtOnce) {
        const int token = segment * kPageTokens + within;
        copy_async(to + token * kWords, x + (token * stride + chunk * kWords), within + own_token < counts[segment]);
      }
    }
    commit_copies();
  };

  Sums sums = {};
  reader.start(begin), start_x(begin / kChunkColumns), start_x(begin / kChunkColumns + 1);
#pragma unroll 1
  for (int chunk = begin / kChunkColumns, column = begin; column < end; ++chunk) {
    if (reader.starts_cell(column)) await_copies_of_warp(), reader.open(column);
    await_earlier_copies_of_thread();
    if constexpr (kHasWarpgroups) publish_panels();
    __syncthreads();  // Every warp has also left the stage that is loaded next.
    start_x(chunk + 2);
    ChunkWeights weights;
    reader.read(column, weights);
    if (column += kChunkColumns; column < end && reader.starts_cell(column)) __syncwarp(), reader.start(column);
    uint4* const stage = stages + chunk % kStages * kStageWords;
    counts[1] ? add_chunk<kType, 2>(weights, stage, sums) : add_chunk<kType, 1>(weights, stage, sums);
  }
  const int row = top + 2 * row_pair();
  write_sums(linear, sums, blockIdx.z * linear.tokens + first_token, tokens, linear.matrix.top[band] + row,
             matrix.rows - row);
}

template <template <DType> class Reader>
auto kernel_for(DType dtype) {
  return dtype == DType::kBFloat16 ? multiply_chunk<DType::kBFloat16, Reader> : multiply_chunk<DType::kFloat16, Reader>;
}

}  // namespace

void launch_chunk_linear(const Linear& linear, const int32_t* counts, Queue queue, int groups, int splits) {
  constexpr int kRowsThatFillAnH100 = 4096;  // in blocks of kMostWarps
  const Bands& matrix = linear.matrix;
  const bool tiled = matrix.band[0].format.tiled;
  if (size_of(linear.x_dtype) != 2 || linear.tokens % kPageTokens ||
      (!tiled && matrix.band[0].format.dtype() != linear.x_dtype))
    throw Error("a chunk's product takes whole segments in 16 bits");
  if (groups > 1 && (matrix.count > 1 || matrix.rows() % (groups * kMostWarps * kTileRows)))
    throw Error("a chunk's product takes no ", groups, " groups in ", matrix.rows(), " rows");
  if (splits > 1 && (linear.bias || matrix.columns() % (splits * kCellColumns)))
    throw Error("a chunk's product takes no ", splits, " splits of ", matrix.columns(),
                " columns, and none with a bias");
  Grid grid{.counts = counts,
            .groups = groups,
            .split_columns = matrix.columns() / splits,
            .warp_bytes = tiled ? 0 : kTileRows * kPlainCellColumns * 2};
  for (int b = 0; tiled && b < matrix.count; ++b) {
    const Tile tile = matrix.band[b].tile(0);
    const Cell whole{tile.format, tile.cell_columns()}, last = tile.cell((tile.columns - 1) & -tile.cell_columns());
    grid.sizes[b] = {
        tile.bytes(), whole.columns, {whole.bytes(), last.bytes()}, {whole.scales_offset(), last.scales_offset()}};
    grid.warp_bytes = std::max(grid.warp_bytes, kNumbersBytes + whole.bytes());
  }
  const auto shared_bytes = [&](int warps) { return kXBytes + warps * grid.warp_bytes; };
  const bool is_tall = matrix.rows() >= device_profile().scaled(kRowsThatFillAnH100);
  const int warps = is_tall && shared_bytes(kMostWarps) <= kSharedBytesOfAnyCard ? kMostWarps : kFewWarps;
  for (int b = 0, rows = warps * kTileRows; b < matrix.count; ++b)
    grid.first_block[b + 1] = grid.first_block[b] + (matrix.band[b].rows + rows - 1) / rows;
  const dim3 blocks((linear.tokens + kTokens - 1) / kTokens, grid.first_block[matrix.count], splits);
  Launch{blocks, dim3(32 * warps), queue.stream, size_t(shared_bytes(warps))}(
      tiled ? kernel_for<TileReader>(linear.x_dtype) : kernel_for<PlainReader>(linear.x_dtype), linear, grid);
}

}  // namespace jmo
