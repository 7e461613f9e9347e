// The two products by head of multi-head latent attention (MLA), for a decode step; see ops/latent.py. A thread loads
// its weights into registers before it waits for its input. It then takes the tokens in turn, so a token's bits do not
// depend on the others.
#include "cuda/attention.h"
#include "cuda/cells.cuh"
#include "cuda/eights.cuh"
#include "cuda/page_blocks.cuh"
#include "cuda/warp.cuh"

namespace jmo {
namespace {

constexpr int kWarps = 8, kThreads = 32 * kWarps;
constexpr int kBlockColumnsOfLatent = kPageBlock, kWarpColumns = 256;  // at eight for each lane
constexpr int kMostPlainSize = 256, kValueRowsOfWarp = 4;

// Keeps weights in 16 bits. Otherwise the compiler widens them all ahead of the loop over tokens, which takes twice the
// registers.
__device__ __forceinline__ uint4 held(uint4 halves) {
  return {unknown(halves.x), unknown(halves.y), unknown(halves.z), unknown(halves.w)};
}

__device__ __forceinline__ float gain_of_query(const LatentToCache& a, int token) {
  return a.growth ? 1 + a.growth * logf(1 + a.positions[token] / a.period) : 1;
}

// Multiplies one head's queries by its keys' matrix, for the 64 columns of the latent from `first`. The whole block
// calls it. Eight threads cover those columns, and each takes every 32nd row.
template <DType kType, bool kInt8, int kRank>
__device__ __forceinline__ void absorb(const LatentToCache& a, int head, int first) {
  __shared__ float partial[kWarps][kBlockColumnsOfLatent];
  const LatentMatrix& matrix = a.matrix;
  const int own_row = threadIdx.x / 8, own_column = threadIdx.x % 8 * 8;
  uint4 weights[kMostPlainSize / 32] = {};
#pragma unroll
  for (int i = 0; i < kMostPlainSize / 32; ++i) {
    if (32 * i + own_row < matrix.plain_size)
      weights[i] = load<uint4>(matrix.row(head, 32 * i + own_row) + 2 * (first + own_column));
  }
  await_previous();
#pragma unroll 1
  for (int token = 0; token < a.tokens; ++token) {
    const size_t row = size_t(token) * matrix.heads + head;
    const float* query = a.queries + row * (matrix.plain_size + 2 * a.pairs);
    const float gain = gain_of_query(a, token);
    float factor[kMostPlainSize / 32], sum[8] = {};
#pragma unroll
    for (int i = 0; i < kMostPlainSize / 32; ++i)
      factor[i] = 32 * i + own_row < matrix.plain_size ? query[32 * i + own_row] : 0;
#pragma unroll
    for (int i = 0; i < kMostPlainSize / 32; ++i) {
      const Eight weight = Eight::widened(kType, held(weights[i]));
#pragma unroll
      for (int j = 0; j < 8; ++j) sum[j] = fmaf(factor[i], weight.at[j], sum[j]);
    }
#pragma unroll
    for (int j = 0; j < 8; ++j) {
      sum[j] += __shfl_xor_sync(~0u, sum[j], 8);
      sum[j] += __shfl_xor_sync(~0u, sum[j], 16);
      if (lane() < 8) partial[threadIdx.x / 32][own_column + j] = sum[j];
    }
    __syncthreads();
    const auto total_of = [&](int column) {
      float total = 0;
#pragma unroll
      for (int warp = 0; warp < kWarps; ++warp) total += partial[warp][column];
      return gain * total;
    };
    const size_t start = row * (kRank + 2 * a.pairs) + first;
    if (kInt8 && threadIdx.x < 32) {
      WarpBlock block{total_of(lane()), total_of(lane() + 32)};
      block.rotate(), block.write(kType, a.absorbed, start);
    } else if (!kInt8 && threadIdx.x < kBlockColumnsOfLatent) {
      write_rounded(kType, a.absorbed, start + threadIdx.x, total_of(threadIdx.x));
    }
    __syncthreads();
  }
}

// A warp applies RoPE to the last columns of one query. With `head` one past the last, it applies RoPE to the token's
// key instead, norms its latent, and writes both to the cache.
template <DType kType, bool kInt8, int kRank>
__device__ __forceinline__ void turn(const LatentToCache& a, int token, int head) {
  const LatentMatrix& matrix = a.matrix;
  const bool is_key = head == matrix.heads;
  const int entry_size = kRank + 2 * a.pairs, slot = a.slots[token],
            pair = min(int(lane()), a.pairs - 1);  // -1 without RoPE
  char* const page = is_key && slot >= 0 ? a.pages.page(slot / kPageTokens) : nullptr;
  float sine, cosine;
  sincosf(float(a.positions[token]) * (a.pairs ? a.frequencies[pair] : 0), &sine, &cosine);
  const float magnitude = is_key ? a.magnitude : a.magnitude * gain_of_query(a, token);
  constexpr int kParts = kRank / kWarpColumns;
  const auto column_of = [](int part) { return part * kWarpColumns + 8 * int(lane()); };
  Eight scales[kParts], values[kParts];
#pragma unroll
  for (int part = 0; part < kParts; ++part) scales[part] = Eight::read(kType, a.norm.scale, column_of(part));
  await_previous();
  if (is_key ? slot < 0 : !a.pairs) return;

  const size_t row = size_t(token) * matrix.heads + head, start = (is_key ? slot % kPageTokens : row) * entry_size;
  const float* const latent = a.latents + size_t(token) * entry_size;
  const float* const from =
      is_key ? latent + kRank : a.queries + row * (matrix.plain_size + 2 * a.pairs) + matrix.plain_size;
  const float x = from[a.interleaved ? 2 * pair : pair], y = from[a.interleaved ? 2 * pair + 1 : pair + a.pairs];
#pragma unroll
  for (int part = 0; part < kParts; ++part) values[part] = Eight::read(DType::kFloat32, latent, column_of(part));
  void* const to = is_key ? page : a.absorbed;
  WarpBlock turned{(x * cosine - y * sine) * magnitude, (y * cosine + x * sine) * magnitude};
  if constexpr (kInt8) {
    turned.rotate();
    if (!is_key) return turned.write(kType, to, start + kRank);
    turned.store(a.pages.int8_row(page, 0, slot % kPageTokens), kRank / kPageBlock);
  } else if (lane() < a.pairs) {
    write_rounded(kType, to, start + kRank + pair, turned.low);
    write_rounded(kType, to, start + kRank + a.pairs + pair, turned.high);
  }
  if (!is_key) return;
  float squares = 0;
#pragma unroll
  for (int part = 0; part < kParts; ++part) squares += values[part].dot(values[part]);
  const float gain = rsqrtf(warp_sum(squares) / kRank + a.norm.epsilon) * a.norm.gain;
#pragma unroll
  for (int part = 0; part < kParts; ++part) {
#pragma unroll
    for (int i = 0; i < 8; ++i) values[part].at[i] *= gain * (scales[part].at[i] + a.norm.offset);
    if constexpr (kInt8) {
      rotate_blocks(values[part]);
      store_blocks(values[part], a.pages.int8_row(page, 0, slot % kPageTokens), column_of(part));
    } else {
      values[part].write(kType, to, start + column_of(part));
    }
  }
}

// The first blocks each absorb 64 columns of one head. In the rest, each warp takes the RoPE of one query or key.
template <DType kType, bool kInt8, int kRank>
__global__ void __launch_bounds__(kThreads, 3) latent_to_cache(const __grid_constant__ LatentToCache a) {
  release_next();
  constexpr int kBlocksOfHead = kRank / kBlockColumnsOfLatent;
  const int heads = a.matrix.heads, block = int(blockIdx.x) - heads * kBlocksOfHead;
  if (block < 0)
    return absorb<kType, kInt8, kRank>(a, blockIdx.x / kBlocksOfHead,
                                       blockIdx.x % kBlocksOfHead * kBlockColumnsOfLatent);
  const int index = block * kWarps + threadIdx.x / 32;
  if (index < a.tokens * (heads + 1)) return turn<kType, kInt8, kRank>(a, index / (heads + 1), index % (heads + 1));
  await_previous();
}

// Multiplies each head's weighted sum of latents by its values' matrix. blockIdx.y picks the head, and a warp takes
// kValueRowsOfWarp rows.
template <DType kType, bool kInt8, int kRank>
__global__ void __launch_bounds__(kThreads, 3) latent_values(const __grid_constant__ LatentValues a) {
  release_next();
  const LatentMatrix& matrix = a.matrix;
  const int head = blockIdx.y, first = (blockIdx.x * kWarps + threadIdx.x / 32) * kValueRowsOfWarp;
  constexpr int kParts = kRank / kWarpColumns;
  uint4 weights[kValueRowsOfWarp][kParts];
#pragma unroll
  for (int r = 0; r < kValueRowsOfWarp; ++r) {
    const char* const row = matrix.row(head, matrix.plain_size + min(first + r, matrix.value_size - 1)) + 16 * lane();
#pragma unroll
    for (int part = 0; part < kParts; ++part) weights[r][part] = load<uint4>(row + 2 * kWarpColumns * part);
  }
  await_previous();
#pragma unroll 1
  for (int token = 0; token < a.tokens; ++token) {
    const size_t row = size_t(token) * matrix.heads + head, at = row * kRank + 8 * lane();
    Eight attended[kParts];
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      attended[part] = Eight::read(DType::kFloat32, a.attended, at + kWarpColumns * part);
      if constexpr (kInt8) rotate_blocks(attended[part]);  // The rotation is its own inverse.
    }
    float own = 0;
#pragma unroll
    for (int r = 0; r < kValueRowsOfWarp; ++r) {
      float sum = 0;
#pragma unroll
      for (int part = 0; part < kParts; ++part)
        sum += attended[part].dot(Eight::widened(kType, held(weights[r][part])));
      sum = warp_sum(sum);
      if (lane() == r) own = sum;
    }
    if (lane() < kValueRowsOfWarp && first + lane() < matrix.value_size)
      write_rounded(kType, a.values, row * matrix.value_size + first + lane(), own);
  }
}

// `with_format`, and then the rank as a constant.
template <class Body>
void with_sizes(const LatentMatrix& matrix, int block, Body body) {
  if (matrix.rank != 256 && matrix.rank != 512) throw Error("latent attention's kernels take no rank of ", matrix.rank);
  with_format(matrix.dtype, block, [&](auto dtype, auto int8) {
    if (matrix.rank == 256) return body(dtype, int8, std::integral_constant<int, 256>{});
    body(dtype, int8, std::integral_constant<int, 512>{});
  });
}

}  // namespace

void launch_latent_to_cache(const LatentToCache& a, Queue queue) {
  if (a.matrix.plain_size > kMostPlainSize || a.pairs > 32 || (a.pages.block ? a.pairs != 32 : a.pairs % 4) ||
      size_of(a.matrix.dtype) != 2) {
    throw Error("latent attention's kernel takes no keys of ", a.matrix.plain_size, " and ", 2 * a.pairs, " columns");
  }
  const int turning = (a.tokens * (a.matrix.heads + 1) + kWarps - 1) / kWarps;
  const Launch launch{dim3(a.matrix.heads * a.matrix.rank / kBlockColumnsOfLatent + turning), kThreads, queue};
  with_sizes(a.matrix, a.pages.block,
             [&](auto dtype, auto int8, auto rank) { launch(latent_to_cache<dtype(), int8(), rank()>, a); });
}

void launch_latent_values(const LatentValues& a, Queue queue) {
  constexpr int kRows = kWarps * kValueRowsOfWarp;
  const Launch launch{dim3((a.matrix.value_size + kRows - 1) / kRows, a.matrix.heads), kThreads, queue};
  with_sizes(a.matrix, a.block,
             [&](auto dtype, auto int8, auto rank) { launch(latent_values<dtype(), int8(), rank()>, a); });
}

}  // namespace jmo
