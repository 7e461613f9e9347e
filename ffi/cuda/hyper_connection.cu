// A hyper-connection for a decode step, in two kernels.
//
// Its matrices are too small to fill a GPU by rows alone, so a block takes a few rows of one stream's part of down, or
// of each stream's part of up. It widens those weights into shared memory before its input is there, and then takes the
// tokens in turn, so a token's bits do not depend on the others.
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

  // Takes four of the matrix's rows, from a multiple of four, into its own from `to`: the kRunColumns at `column`, into
  // those at `at`. The block must then call `await`.
  __device__ __forceinline__ void take(const Bands& matrix, int first_row, int column, int to, int at) const {
    const int band = matrix.band_of(first_row), within = first_row - matrix.top[band];
    const Matrix& own = matrix.band[band];
    if (within >= own.rows) return;
    const auto decode = [&](Format format, int first, auto count) __attribute__((always_inline)) {
      const Tile tile = Matrix{format, own.rows, own.columns, own.start}.tile(unsigned(within) / kTileRows);
      constexpr int kCount = decltype(count)::value;
      uint4 halves[kCount][2];
#pragma unroll
      for (int r = 0; r < kCount; ++r) {
        float weights[kRunColumns];
        read_run(tile, unsigned(within) % kTileRows / 4 * 4 + first + r, unsigned(column) / 16 * 16, weights);
        halves[r][0] = Eight::of(weights).narrowed(kType), halves[r][1] = Eight::of(weights + 8).narrowed(kType);
      }
#pragma unroll
      for (int i = 0; i < 2 * kCount; ++i)
        reinterpret_cast<uint4*>(row(to + first + i / 2) + 2 * at)[i % 2] = halves[i / 2][i % 2];
    };
    // With the format as a constant, all four rows' loads are made at once. Hyper-connections come in these three.
    constexpr Format kInt8 = kInt8Format, kQ8 = kQ8Format, kFloats{Code(kType), true};
    constexpr std::integral_constant<int, 4> kAll;
    const uint32_t bits = bits_as<uint32_t>(own.format);
    if (bits == kInt8.bits()) return decode(kInt8, 0, kAll);
    if (bits == kQ8.bits()) return decode(kQ8, 0, kAll);
    if (bits == kFloats.bits()) return decode(kFloats, 0, kAll);
#pragma unroll 1
    for (int r = 0; r < min(4, own.rows - within); ++r) {
      if (own.format.tiled) {
        decode(own.format, r, std::integral_constant<int, 1>{});
      } else {
        copy_async(row(to + r) + 2 * at, own.row(within + r) + 2 * column, true);
        copy_async(row(to + r) + 2 * at + 16, own.row(within + r) + 2 * column + 16, true);
      }
    }
  }

  __device__ __forceinline__ void await() const {
    await_copies_of_warp();
    __syncthreads();
  }
};

// A thread has eight columns of the stream. The norm's gain is applied after the product, which so need not wait for
// it.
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
  const int own_rows = threadIdx.x % 2 * 4, own_run = threadIdx.x / 2 * kRunColumns;
  if (is_real) held.take(a.down, first_row + own_rows, stream * s.hidden + own_run, own_rows, own_run);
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

// A block makes kUpRows columns of the result. kUpSharing threads share each of its rows of each stream.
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
    const int stream = piece / (rank / 4), own_rows = piece % 4 * 4, own_run = piece % (rank / 4) / 4 * kRunColumns;
    held.take(a.up, stream * s.hidden + first + own_rows, own_run, stream * kUpRows + own_rows, own_run);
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
