// A hyper-connection for a decode step, in two kernels: project_down, and then mix_streams. See
// ops/hyper_connection.py.
//
// Its two matrices are too small to fill a GPU if they are divided by rows alone. So a block takes a few rows of down
// over one stream's columns, or a few rows of up for each stream. It decodes those weights into shared memory before it
// waits for its input. It then takes the tokens in turn, so a token's bits do not depend on the others.
#include "cuda/cells.cuh"
#include "cuda/recurrence.cuh"
#include "cuda/streams.cuh"
#include "formats/packings.h"

namespace jmo {
namespace {

constexpr int kDownRows = 8, kUpRows = kTileRows, kUpSharing = 4, kMostThreads = 1024;
constexpr Format kInt8Format = packing_named("int8").format, kQ8Format = packing_named("q8_0").format;

// Rows of weights in shared memory, in the model's 16-bit dtype.
template <DType kType>
struct HeldRows {
  char* start;
  int columns;

  // The padding puts neighbouring rows in different banks.
  JMO_SHARED static int row_bytes(int columns) { return 2 * columns + 64; }

  __device__ __forceinline__ char* row(int index) const { return start + index * row_bytes(columns); }
  __device__ __forceinline__ Eight read(int index, int column) const { return Eight::read(kType, row(index), column); }

  // Decodes one thread's piece, 16 columns of four rows, into the held rows from `to` on. `first_row` is a multiple of
  // four. The held rows start at the matrix's `first_column`, and have columns / kRunColumns pieces. The block must
  // call `await` before it reads them.
  __device__ __forceinline__ void take(const Bands& matrix, int first_row, int first_column, int piece, int to) const {
    const int band = matrix.band_of(first_row), within = first_row - matrix.top[band];
    const Matrix& own = matrix.band[band];
    if (within >= own.rows) return;
    // Hyper-connections come in floats or in these formats, which as constants take a fraction of the instructions.
    constexpr Format kInt8 = kInt8Format, kQ8 = kQ8Format, kFloats{Code(kType), true};
    const uint32_t bits = bits_as<uint32_t>(own.format);
    if (bits == kInt8.bits()) return take_quads(kInt8, own, within, first_column, piece, to);
    if (bits == kQ8.bits()) return take_quads(kQ8, own, within, first_column, piece, to);
    if (bits == kFloats.bits()) return take_quads(kFloats, own, within, first_column, piece, to);
    const int at = piece * kRunColumns;
#pragma unroll 1
    for (int r = 0; r < min(4, own.rows - within); ++r) {
      char* const run = row(to + r) + 2 * at;
      if (own.format.tiled) {
        decode_run(own, within + r, first_column + at, run);
      } else {
        const char* const from = own.row(within + r) + 2 * (first_column + at);
        copy_async(run, from, true), copy_async(run + 16, from + 16, true);
      }
    }
  }

  __device__ __forceinline__ void await() const {
    await_copies_of_warp();
    __syncthreads();
  }

 private:
  static __device__ __noinline__ void decode_run(const Matrix matrix, int row, int column, char* to) {
    float weights[kRunColumns];
    matrix.read(row, column, weights);
    Eight::of(weights).write(kType, to, 0), Eight::of(weights + 8).write(kType, to, 8);
  }

  // The quick path, for tiles of bytes or of the model's floats. Here a piece is four quads that lie far apart, so that
  // neighbouring threads' loads coalesce.
  __device__ __forceinline__ void take_quads(Format format, const Matrix& matrix, unsigned first_row, int first_column,
                                             int piece, int to) const {
    const Tile tile = Matrix{format, matrix.rows, matrix.columns, matrix.start}.tile(first_row / kTileRows);
    const unsigned own_row = first_row % kTileRows;
    uint2 quads[4][4];  // by quad and row
#pragma unroll
    for (int q = 0; q < 4; ++q) {
      const unsigned column = first_column + 4 * piece + q * (columns / 4), within = column % tile.cell_columns();
      const Cell cell = tile.cell(column - within);
      if (format.code == Code::kUint8) {
        const auto words = load<Several<uint32_t, 4>>(cell.start + within * kTileRows + 4 * own_row);
        Several<float, 4> scales;
        const int group = within >> format.group_shift;
        cell.read_scales<4>(group, group + 1, 1, own_row, scales.at, nullptr);
#pragma unroll
        for (int r = 0; r < 4; ++r) {
          float weights[4];
#pragma unroll
          for (int i = 0; i < 4; ++i)
            weights[i] =
                scales.at[r] * (from_bits(__byte_perm(words.at[r], 0x4b000000, 0x7440 + i)) - (0x1p23f + format.zero));
          quads[q][r] = {narrow(kType, weights), narrow(kType, weights + 2)};
        }
      } else {
        Several<uint32_t, 2> pairs[4];  // of rows, in each column
#pragma unroll
        for (int i = 0; i < 4; ++i)
          pairs[i] = load<Several<uint32_t, 2>>(cell.start + 2 * ((within + i) * kTileRows + own_row));
#pragma unroll
        for (int r = 0; r < 4; ++r) {
          const unsigned halves = r % 2 ? 0x7632 : 0x5410;
          quads[q][r] = {__byte_perm(pairs[0].at[r / 2], pairs[1].at[r / 2], halves),
                         __byte_perm(pairs[2].at[r / 2], pairs[3].at[r / 2], halves)};
        }
      }
    }
#pragma unroll
    for (int i = 0; i < 16; ++i)
      reinterpret_cast<uint2*>(row(to + i % 4))[piece + i / 4 * (columns / 16)] = quads[i / 4][i % 4];
  }
};

// blockIdx.y picks a stream, and blockIdx.x kDownRows rows of down. A thread has eight columns of the stream. The block
// writes that stream's share of the product to `partial`. The norm's gain multiplies the product and not x, so that one
// reduction serves both.
template <DType kType>
__global__ void __launch_bounds__(kMostThreads) project_down(const __grid_constant__ HyperConnection a) {
  __shared__ float of_warp[kMostThreads / 32][kDownRows + 1];
  release_next();
  const Streams& s = a.streams;
  const int stream = blockIdx.y, first_row = blockIdx.x * kDownRows, warps = blockDim.x / 32;
  const bool is_real = 8 * threadIdx.x < s.hidden;
  const int column = is_real ? 8 * threadIdx.x : 0;
  const HeldRows<kType> held{shared_memory(), s.hidden};
  const Eight scale = Eight::read(kType, a.norm.scale, stream * s.hidden + column);
  const int own_rows = threadIdx.x % 2 * 4;
  if (is_real) held.take(a.down, first_row + own_rows, stream * s.hidden, threadIdx.x / 2, own_rows);
  held.await();
  await_previous();

#pragma unroll 1
  for (int token = 0; token < s.tokens; ++token) {
    const size_t row = size_t(token) * s.count + stream;
    const Eight total = read_total(s, kType, token, stream, column);
    Eight scaled;
#pragma unroll
    for (int i = 0; i < 8; ++i) scaled.at[i] = total.at[i] * (scale.at[i] + a.norm.offset);
    float sums[kDownRows + 1];
#pragma unroll
    for (int r = 0; r < kDownRows; ++r) sums[r] = scaled.dot(held.read(r, column));
    sums[kDownRows] = total.dot(total);
#pragma unroll
    for (int r = 0; r <= kDownRows; ++r) {
      const float sum = warp_sum(is_real ? sums[r] : 0);
      if (lane() == 0) of_warp[threadIdx.x / 32][r] = sum;
    }
    __syncthreads();
    // The first block of a stream also writes the stream, and needs the gain in every warp.
    if (threadIdx.x < 32 || blockIdx.x == 0) {
      float sum = 0;
#pragma unroll 4
      for (int warp = 0; warp < warps; ++warp) sum += of_warp[warp][min(lane(), kDownRows)];
      const float gain = rsqrtf(__shfl_sync(~0u, sum, kDownRows) / s.hidden + a.norm.epsilon) * a.norm.gain;
      if (threadIdx.x < min(kDownRows, a.down_rows() - first_row))
        a.partial[row * a.down_rows() + first_row + threadIdx.x] = sum * gain;
      if (blockIdx.x == 0 && is_real) {
#pragma unroll
        for (int i = 0; i < 8; ++i) scaled.at[i] *= gain;
        total.write(DType::kFloat32, a.total, row * s.hidden + column);
        scaled.write(DType::kFloat32, a.normed, row * s.hidden + column);
      }
    }
    __syncthreads();
  }
}

// A block makes kUpRows columns of the result. It adds up the streams' shares of down's product, multiplies their SiLU
// by its rows of up, and takes the mean of the normed streams times the sigmoids of that. kUpSharing threads share each
// row of up. Block 0 also writes the gates for the layer's output.
template <DType kType>
__global__ void __launch_bounds__(kMostThreads) mix_streams(const __grid_constant__ HyperConnection a) {
  __shared__ float gated[kMostThreads / kUpSharing];
  release_next();
  const Streams& s = a.streams;
  const int rank = a.rank(), first = blockIdx.x * kUpRows, own_row = threadIdx.x / kUpSharing;
  float* const inner = reinterpret_cast<float*>(shared_memory());
  const HeldRows<kType> held{reinterpret_cast<char*>(inner + rank), rank};
#pragma unroll 1
  for (unsigned piece = threadIdx.x; piece < s.count * rank / 4; piece += blockDim.x) {
    const int stream = piece / (rank / 4), own_rows = piece % 4 * 4;
    held.take(a.up, stream * s.hidden + first + own_rows, 0, piece % (rank / 4) / 4, stream * kUpRows + own_rows);
  }
  held.await();
  await_previous();

  // Threads past the block's rows only help with the rest.
  const int row = min(own_row, s.count * kUpRows - 1);
#pragma unroll 1
  for (int token = 0; token < s.tokens; ++token) {
    const size_t first_stream = size_t(token) * s.count;
    const float normed = a.normed[(first_stream + row / kUpRows) * s.hidden + first + row % kUpRows];
    for (int r = threadIdx.x; r < (blockIdx.x ? rank : a.down_rows()); r += blockDim.x) {
      float mean = 0;
#pragma unroll 4
      for (int stream = 0; stream < s.count; ++stream) mean += a.partial[(first_stream + stream) * a.down_rows() + r];
      mean /= s.count;
      if (r < rank) inner[r] = mean * sigmoid(mean);
      if (r >= rank) a.gates[first_stream + r - rank] = 2 * sigmoid(mean);
    }
    __syncthreads();
    if (own_row == row) {
      float logit = 0;
#pragma unroll 5
      for (int column = threadIdx.x % kUpSharing * 8; column < rank; column += kUpSharing * 8)
        logit += held.read(row, column).dot(Eight::read(DType::kFloat32, inner, column));
      logit += __shfl_xor_sync(~0u, logit, 1);
      logit += __shfl_xor_sync(~0u, logit, 2);
      if (threadIdx.x % kUpSharing == 0) gated[row] = normed * sigmoid(logit);
    }
    __syncthreads();
    if (threadIdx.x < kUpRows) {
      float sum = 0;
      for (int stream = 0; stream < s.count; ++stream) sum += gated[stream * kUpRows + threadIdx.x];
      write_rounded(kType, a.mixed, size_t(token) * s.hidden + first + threadIdx.x, sum / s.count);
    }
  }
}

template <DType kType>
void launch(const HyperConnection& a, Queue queue) {
  const Streams& s = a.streams;
  const int down_threads = round_up(s.hidden / 8, 32), up_rows = s.count * kUpRows;
  const int up_threads = std::max(up_rows * kUpSharing, std::min<int>(round_up(a.down_rows(), 32), kMostThreads));
  if (s.hidden % kSums || std::max(down_threads, up_threads) > kMostThreads) {
    throw Error("a hyper-connection's kernels take no ", s.count, " streams of ", s.hidden, " columns");
  }
  const size_t down_bytes = kDownRows * HeldRows<kType>::row_bytes(s.hidden);
  const size_t up_bytes = a.rank() * sizeof(float) + up_rows * HeldRows<kType>::row_bytes(a.rank());
  const dim3 down_grid((a.down_rows() + kDownRows - 1) / kDownRows, s.count);
  Launch{down_grid, dim3(down_threads), queue, down_bytes, a.down.bytes()}(project_down<kType>, a);
  Launch{dim3(s.hidden / kUpRows), dim3(up_threads), queue.overlapping(), up_bytes, a.up.bytes()}(mix_streams<kType>,
                                                                                                  a);
}

}  // namespace

void launch_hyper_connection(const HyperConnection& a, Queue queue) {
  if (a.streams.dtype == DType::kFloat32) throw Error("a hyper-connection's kernels take a 16-bit dtype");
  a.streams.dtype == DType::kBFloat16 ? launch<DType::kBFloat16>(a, queue) : launch<DType::kFloat16>(a, queue);
}

}  // namespace jmo
