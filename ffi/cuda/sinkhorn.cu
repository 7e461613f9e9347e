// Mixes the residual streams, in two kernels; see MixStreams. project_streams adds the previous layer's output to the
// streams, and multiplies them by the gates' matrix in spans of 256 columns. read_streams adds up the spans' shares,
// and makes the gates, the mixing matrix and the next layer's input.
#include "cuda/compressed.h"
#include "cuda/eights.cuh"

namespace jmo {
namespace {

constexpr int kStreams = MixStreams::kStreams, kSpan = MixStreams::kSpan, kPartials = MixStreams::kSums;
constexpr int kRowsOfWarp = 3, kSquares = kRowsOfWarp * kSpan / 32;  // The sum of squares follows the logits.
constexpr int kPromptTokens = 8, kMostWarps = 32;
static_assert(kSquares == (2 + kStreams) * kStreams);

// One value of one stream, after the mixing of the streams and the addition of any pending terms.
__device__ __forceinline__ float total_at(const MixStreams& a, size_t token, int stream, int column) {
  const Streams& s = a.streams;
  const float* const x = s.x + token * kStreams * s.hidden + column;
  if (!s.gates) return x[stream * s.hidden];
  const size_t at = token * s.hidden + column;
  // For an absent array, x is loaded and ignored. A branch would stop the loads from being issued together.
  const float wide = (s.wide ? s.wide : s.x)[at], gate = s.gates[token * kStreams + stream];
  const uint16_t narrow = static_cast<const uint16_t*>(s.narrow ? s.narrow : s.x)[at];
  float total = 0;
#pragma unroll
  for (int from = 0; from < kStreams; ++from)
    total = fmaf(a.term_mixing[(token * kStreams + from) * kStreams + stream], x[from * s.hidden], total);
  const float widened = s.dtype == DType::kFloat16 ? from_float16(narrow) : from_bits(uint32_t(narrow) << 16);
  return fmaf(gate, (s.wide ? wide : 0) + (s.narrow ? widened : 0), total);
}

// blockIdx.x picks a span, and blockIdx.y kTokens tokens, each of which gets the arithmetic that it would have alone. A
// warp loads kRowsOfWarp rows of the matrix before the wait. The block writes the span's share of each logit, and of
// the sum of squares, to `partial`.
template <int kTokens>
__global__ void __launch_bounds__(kSpan) project_streams(const __grid_constant__ MixStreams a) {
  __shared__ __align__(16) float totals[kTokens][kSpan];
  release_next();
  const Streams& s = a.streams;
  const int width = kStreams * s.hidden, first = blockIdx.x * kSpan, first_row = threadIdx.x / 32 * kRowsOfWarp;
  const int first_token = blockIdx.y * kTokens, tokens = min(kTokens, s.tokens - first_token);
  Eight weights[kRowsOfWarp] = {};
#pragma unroll
  for (int r = 0; r < kRowsOfWarp; ++r) {
    if (first_row + r < a.logits())
      weights[r] = Eight::read(DType::kFloat32, a.matrix, size_t(first_row + r) * width + first + 8 * lane());
  }
  const int stream = first / s.hidden, column = first % s.hidden + threadIdx.x;
  await_previous();

#pragma unroll
  for (int t = 0; t < kTokens; ++t)
    totals[t][threadIdx.x] = total_at(a, first_token + min(t, tokens - 1), stream, column);
  __syncthreads();
#pragma unroll 2
  for (int t = 0; t < tokens; ++t) {
    const size_t token = first_token + t;
    if (a.total) a.total[token * width + first + threadIdx.x] = totals[t][threadIdx.x];
    const Eight total = Eight::read(DType::kFloat32, totals[t], 8 * lane());
    float* const partial = a.partial + (token * gridDim.x + blockIdx.x) * kPartials;
#pragma unroll
    for (int r = 0; r <= kRowsOfWarp; ++r) {
      const float sum = warp_sum(total.dot(r < kRowsOfWarp ? weights[r % kRowsOfWarp] : total));
      if (r < kRowsOfWarp && lane() == 0) partial[first_row + r] = sum;
      if (r == kRowsOfWarp && threadIdx.x == 0) partial[kSquares] = sum;
    }
  }
}

// Normalises the rows and columns of a 4 x 4 matrix in turn. Each half of a warp holds the whole matrix, an element to
// a lane, with a row in four neighbouring lanes.
__device__ __forceinline__ float sinkhorn(float logit, int rounds, float floor) {
  const auto sum_along = [](float value, int distance) {
    value += __shfl_xor_sync(~0u, value, distance);
    return value + __shfl_xor_sync(~0u, value, 2 * distance);
  };
  float peak = fmaxf(logit, __shfl_xor_sync(~0u, logit, 1));
  peak = fmaxf(peak, __shfl_xor_sync(~0u, peak, 2));
  float value = expf(logit - peak);
  value = value / sum_along(value, 1) + floor;
#pragma unroll 1
  for (int step = 1; step < 2 * rounds; ++step)
    value = __fdividef(value, sum_along(value, step % 2 ? kStreams : 1) + floor);
  return value;
}

// blockIdx.x picks a token. Block y = 0 makes the layer's input, with eight columns to a thread. Block y = 1 makes the
// gates and the mixing matrix for the next connection. They run side by side, since Sinkhorn's rounds take as long as
// all the rest.
__global__ void __launch_bounds__(32 * kMostWarps) read_streams(const __grid_constant__ MixStreams a) {
  __shared__ float of_warp[kMostWarps][kPartials];
  release_next();
  const Streams& s = a.streams;
  const size_t token = blockIdx.x;
  const int warp = threadIdx.x / 32, warps = blockDim.x / 32, column = 8 * threadIdx.x;
  const bool has_logit = int(lane()) < a.logits();
  const float scale = has_logit ? a.scales[min(lane() / kStreams, 2u)] : 0, bias = has_logit ? a.bias[lane()] : 0;
  const uint4 norm = static_cast<const uint4*>(a.norm.scale)[threadIdx.x];
  await_previous();

  const float* const partial = a.partial + (token * warps + warp) * kStreams * kPartials + min(int(lane()), kSquares);
  Eight streams[kStreams];
  float sum = 0;
#pragma unroll
  for (int i = 0; i < kStreams; ++i)
    streams[i] = Eight::read(DType::kFloat32, a.total ? a.total : s.x, (token * kStreams + i) * s.hidden + column);
#pragma unroll
  for (int i = 0; i < kStreams; ++i) sum += partial[i * kPartials];
  of_warp[warp][lane()] = sum;
  __syncthreads();
  if (blockIdx.y && warp) return;
  sum = 0;
#pragma unroll 4
  for (int other = 0; other < warps; ++other) sum += of_warp[other][lane()];
  const float gain = rsqrtf(__shfl_sync(~0u, sum, kSquares) / (kStreams * s.hidden) + a.norm.epsilon);
  const float logit = sum * gain * scale + bias, gate = 1 / (1 + expf(-logit));
  if (blockIdx.y) {
    constexpr int kCells = kStreams * kStreams;
    if (lane() / kStreams == 1) a.gates[token * kStreams + lane() % kStreams] = 2 * gate;
    const float value = sinkhorn(__shfl_sync(~0u, logit, 2 * kStreams + lane() % kCells), a.rounds, a.floor);
    if (lane() < kCells) a.mixing[token * kCells + lane()] = value;
    return;
  }

  Eight read{};
#pragma unroll
  for (int i = 0; i < kStreams; ++i) {
    const float share = __shfl_sync(~0u, a.matrix ? gate + a.floor : 1.f / kStreams, i);
#pragma unroll
    for (int j = 0; j < 8; ++j) read.at[j] = fmaf(share, streams[i].at[j], read.at[j]);
  }
  const float factor = rsqrtf(block_sum(read.dot(read), warp, warps) / s.hidden + a.norm.epsilon) * a.norm.gain;
  const Eight scales = Eight::widened(s.dtype, norm);
#pragma unroll
  for (int j = 0; j < 8; ++j) read.at[j] *= factor * (scales.at[j] + a.norm.offset);
  read.write(s.dtype, a.normed, token * s.hidden + column);
}

}  // namespace

void launch_mix_streams(const MixStreams& a, Queue queue) {
  const Streams& s = a.streams;
  if (s.count != kStreams || s.hidden % kSpan || s.hidden > kMostWarps * kSpan || size_of(s.dtype) != 2)
    throw Error("the kernels that mix streams take no ", s.count, " of ", s.hidden, " columns, nor float32");
  const int each = s.tokens < kPageTokens ? 1 : kPromptTokens;
  const Launch projecting{dim3(kStreams * s.hidden / kSpan, (s.tokens + each - 1) / each), kSpan, queue};
  projecting(each == 1 ? project_streams<1> : project_streams<kPromptTokens>, a);
  Launch{dim3(s.tokens, a.rounds ? 2 : 1), dim3(s.hidden / 8), queue.overlapping()}(read_streams, a);
}

}  // namespace jmo
