// The norms and RoPE of DeepSeek-V4's attention, whose heads share one key; see ops/shared_heads.py. A warp takes one
// vector of one token: a query, the key, or a query of the indexer. A lane has eight of every 256 columns. The scales,
// the cosines and sines, and the page's address are loaded before the wait.
#include "cuda/compressed.h"
#include "cuda/eights.cuh"

namespace jmo {
namespace {

constexpr int kWarps = 4, kPieces = 2, kPieceColumns = 8 * 32;

__global__ void __launch_bounds__(32 * kWarps) heads_to_cache(const __grid_constant__ HeadsToCache a) {
  release_next();
  const int rows = a.heads + 1 + a.index_heads, number = blockIdx.x * kWarps + threadIdx.x / 32;
  if (number >= a.tokens * rows) return;  // Every block has a warp that waits.
  const size_t token = number / rows;
  const int head = number % rows, index_head = head - a.heads - 1;
  const bool is_key = head == a.heads, is_index = index_head >= 0;
  const int size = is_index ? a.index_size : a.size, plain = size - a.rotated, slot = a.slots[token];
  const float* from = a.projected + token * a.stride + (is_index ? a.heads * a.size + index_head * size : head * size);
  void* to = is_index ? a.index_queries : a.queries;
  size_t start = (is_index ? token * a.index_heads + index_head : token * a.heads + head) * size;
  if (is_key) {
    from = a.keys + token * a.key_stride, start = 0;
    to = slot < 0 ? nullptr : a.pages.page(slot / kPageTokens) + a.pages.offset_of(0, slot % kPageTokens);
  }
  Eight scales[kPieces] = {}, turns[kPieces] = {}, values[kPieces] = {};
  const auto column_of = [](int piece) { return piece * kPieceColumns + 8 * int(lane()); };
#pragma unroll
  for (int piece = 0; piece < kPieces; ++piece) {
    const int column = column_of(piece);
    if (column < size && is_key) scales[piece] = Eight::read(a.dtype, a.key_norm, column);
    if (column < size && column >= plain)
      turns[piece] = Eight::read(DType::kFloat32, a.turns, token * a.rotated + column - plain);
  }
  await_previous();
  if (!to) return;

#pragma unroll
  for (int piece = 0; piece < kPieces; ++piece) {
    if (column_of(piece) < size) values[piece] = Eight::read(DType::kFloat32, from, column_of(piece));
  }
  const float squares = warp_sum(values[0].dot(values[0]) + values[1].dot(values[1]));
  const float gain = is_index ? 1 : rsqrtf(squares / size + a.epsilon);
#pragma unroll
  for (int piece = 0; piece < kPieces; ++piece) {
    float (&own)[8] = values[piece].at;
#pragma unroll
    for (int i = 0; i < 8; ++i) own[i] *= is_key ? gain * scales[piece].at[i] : gain;
#pragma unroll
    for (int i = 0; i < 8; i += 2) {
      const float cosine = turns[piece].at[i], sine = turns[piece].at[i + 1], first = own[i], second = own[i + 1];
      if (column_of(piece) >= plain)
        own[i] = first * cosine - second * sine, own[i + 1] = second * cosine + first * sine;
    }
    if (column_of(piece) < size) values[piece].write(a.dtype, to, start + column_of(piece));
  }
}

}  // namespace

void launch_heads_to_cache(const HeadsToCache& a, Queue queue) {
  const bool in_eights = (a.size | a.index_size | a.rotated | a.stride | a.key_stride) % 8 == 0;
  if (!in_eights || std::max(a.size, a.index_size) > kPieces * kPieceColumns || a.pages.block)
    throw Error("the kernel for heads that share a key takes none of ", a.size, " and ", a.index_size, " columns");
  const int rows = a.tokens * (a.heads + 1 + a.index_heads);
  Launch{dim3((rows + kWarps - 1) / kWarps), 32 * kWarps, queue}(heads_to_cache, a);
}

}  // namespace jmo
