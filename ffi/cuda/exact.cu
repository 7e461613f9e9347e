// The decode kernels. A record may be in a slot, in staging, or in pinned host memory, where reading it is the upload.
#include "cuda/dot.cuh"
#include "cuda/kernels.h"

namespace jmo {
namespace {

constexpr int kThreads = kDotThreads, kPairsPerBlock = kThreads / kThreadsPerRow;
constexpr int kLookAheadChoices = 16;  // The blocks of later ones start after the plan is made.

__device__ __forceinline__ int pair_index() { return blockIdx.x * kPairsPerBlock + threadIdx.x / kThreadsPerRow; }

template <class Word>
__device__ __forceinline__ void copy_words(const void* to, ptrdiff_t distance, int bytes) {
  constexpr int kInFlight = 4;
  Word* target = static_cast<Word*>(const_cast<void*>(to));
  const Word* source = reinterpret_cast<const Word*>(static_cast<const char*>(to) + distance);
  const int words = bytes / sizeof(Word);
  for (int first = threadIdx.x; first < words; first += kInFlight * kThreads) {
    Word word[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (first + i * kThreads < words) word[i] = __ldcv(source + first + i * kThreads);
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (first + i * kThreads < words) target[first + i * kThreads] = word[i];
    }
  }
}

// Uploads this block's rows of a matrix in a lent slot. The record in host memory lies `distance` bytes further on.
__device__ __noinline__ void upload_rows(const Matrix matrix, int rows, ptrdiff_t distance) {
  const int first = blockIdx.x * rows;
  const Row row = matrix.row(first);
  copy_words<uint4>(row.codes, distance, rows * matrix.row_bytes());
  const int scale_rows = (rows - 1) / encoding(matrix.format).block_rows + 1;
  copy_words<uint32_t>(row.scales, distance, scale_rows * matrix.scale_row_bytes());
  if (matrix.bias) copy_words<uint32_t>(matrix.bias + first, distance, rows * sizeof(float));
  __syncthreads();
}

// As much of this block's rows as memory can deliver while the plan is made.
__device__ __forceinline__ void look_ahead(const LookAhead& ahead, const Shape& shape) {
  constexpr int kLine = 128, kBytesPerRow = 2048;
  if (!ahead.map) return;
  const unsigned id = ahead.ids[blockIdx.y], layer = *ahead.layer;
  if (id >= shape.experts || layer >= ahead.layers) return;
  const Place place = atomic::peek(ahead.map[layer * shape.experts + id]);
  if (!is_resident(place)) return;
  for (const Part part : {kGate, kUp}) {
    const Matrix matrix = shape.matrix(part, address(place) + shape.part_offset(part));
    const int bytes = min(kBytesPerRow, int(matrix.row_bytes()));
    for (int at = threadIdx.x % kThreadsPerRow * kLine; at < bytes; at += kThreadsPerRow * kLine) {
      asm volatile("prefetch.global.L2 [%0];" : : "l"(matrix.row(pair_index()).codes + at));
    }
  }
}

// A pair is one row of gate and the same row of up. Computes it for the choices from `at`, up to kTokens of them.
template <Format kFormat, int kTokens>
__device__ __forceinline__ void gate_up_pair(const Batch& batch, const Matrix& gate, const Matrix& up, int at, int end,
                                             bool one_token) {
  const int r = pair_index();
  const float* x[kTokens];
#pragma unroll
  for (int t = 0; t < kTokens; ++t) {
    const size_t token = one_token ? 0 : batch.order[min(at + t, end - 1)] / batch.top_k;
    x[t] = static_cast<const float*>(batch.x) + token * gate.columns;
  }
  float out[kTokens][2];
  dot<kFormat>({gate.row(r), up.row(r)}, gate.columns, x, end - at, out, [] {});
#pragma unroll
  for (int t = 0; t < kTokens; ++t) {
    if (threadIdx.x % kThreadsPerRow != t || at + t >= end) continue;
    static_cast<float*>(batch.hidden)[size_t(at + t) * gate.rows + r] =
        batch.shape.activation(gate.with_bias(r, out[t][0]), up.with_bias(r, out[t][1]));
  }
}

// A pair is two neighbouring rows. Their first weights load while gate_up is still running.
template <Format kFormat, int kTokens>
__device__ __forceinline__ void down_pair(const Batch& batch, const Matrix& matrix, int at, int end) {
  const int r = 2 * pair_index();
  const float* x[kTokens];
  uint32_t choice[kTokens];
#pragma unroll
  for (int t = 0; t < kTokens; ++t) {
    x[t] = static_cast<const float*>(batch.hidden) + size_t(min(at + t, end - 1)) * matrix.columns;
    choice[t] = batch.order[min(at + t, end - 1)];
  }
  float out[kTokens][2];
  dot<kFormat>({matrix.row(r), matrix.row(r + 1)}, matrix.columns, x, end - at, out, [] { await_previous(); });
#pragma unroll
  for (int t = 0; t < kTokens; ++t) {
    if (threadIdx.x % kThreadsPerRow != t || at + t >= end) continue;
    *reinterpret_cast<float2*>(batch.y + size_t(choice[t]) * matrix.rows + r) = {matrix.with_bias(r, out[t][0]),
                                                                                 matrix.with_bias(r + 1, out[t][1])};
  }
}

// On each multiprocessor, which bounds the registers. These were the quickest on an H100; zero leaves it to nvcc.
constexpr int blocks_at_once(Format format, int tokens, Part part) {
  if (tokens == 1 && is_staged(format)) return part == kDown ? 5 : 2;
  if (part == kDown) return tokens <= 2 ? 4 : 2;
  return tokens == 2 ? 4 : 0;
}

// In a decode batch most experts meet one token, and that form keeps more weights in flight.
template <Format kFormat, int kTokens>
__global__ void __launch_bounds__(kThreads, blocks_at_once(kFormat, kTokens, kGate))
    gate_up(const __grid_constant__ Batch batch) {
  const Shape shape = batch.shape.known<kFormat>();
  if (kTokens <= 2 && blockIdx.y < kLookAheadChoices) look_ahead(batch.ahead, shape);
  await_previous();
  release_next();
  const Task task = batch.tasks[blockIdx.y];
  const ptrdiff_t distance = batch.upload_distance ? batch.upload_distance[blockIdx.y] : 0;
  const Matrix gate = shape.matrix(kGate, task.part[kGate]), up = shape.matrix(kUp, task.part[kUp]);
  if (distance) upload_rows(gate, kPairsPerBlock, distance), upload_rows(up, kPairsPerBlock, distance);
  const int end = task.first + task.count;
  if (kTokens == 2 && task.count == 1) return gate_up_pair<kFormat, 1>(batch, gate, up, task.first, end, false);
  for (int at = task.first; at < end; at += kTokens)
    gate_up_pair<kFormat, kTokens>(batch, gate, up, at, end, kTokens == 1);
}

template <Format kFormat, int kTokens>
__global__ void __launch_bounds__(kThreads, blocks_at_once(kFormat, kTokens, kDown))
    down(const __grid_constant__ Batch batch) {
  release_next();
  const Task task = batch.tasks[blockIdx.y];
  const ptrdiff_t distance = batch.upload_distance ? batch.upload_distance[blockIdx.y] : 0;
  if (!task.count) return await_previous();  // So that the end of this kernel implies the end of the last.
  const Matrix matrix = batch.shape.known<kFormat>().matrix(kDown, task.part[kDown]);
  if (distance) upload_rows(matrix, 2 * kPairsPerBlock, distance);
  const int end = task.first + task.count;
  if (kTokens == 2 && task.count == 1) return down_pair<kFormat, 1>(batch, matrix, task.first, end);
  for (int at = task.first; at < end; at += kTokens) down_pair<kFormat, kTokens>(batch, matrix, at, end);
}

template <Format kFormat, int kTokens>
void launch(const Batch& batch, int tasks, bool early, cudaStream_t stream) {
  const int width = batch.shape.padded_width(), hidden = batch.shape.padded_hidden();
  Launch{dim3(width / kPairsPerBlock, tasks), kThreads, stream, early}(gate_up<kFormat, kTokens>, batch);
  Launch{dim3(hidden / kPairsPerBlock / 2, tasks), kThreads, stream, true}(down<kFormat, kTokens>, batch);
}

}  // namespace

void launch_exact(const Batch& batch, int tasks, int tokens, bool early, cudaStream_t stream) {
  with_format(batch.shape.format, [&](auto format) {
    const auto chosen = tokens == 1              ? launch<format(), 1>
                        : tokens <= kExactTokens ? launch<format(), 2>
                                                 : launch<format(), 4>;
    chosen(batch, tasks, early, stream);
  });
}

}  // namespace jmo
