// From the QKV projection to queries and cache entries: the norms, the clip and RoPE. See ops/qkv.py.
#include "cuda/attention.h"
#include "cuda/page_blocks.cuh"
#include "cuda/warp.cuh"

namespace jmo {
namespace {

constexpr int kMostColumns = 512;

// blockIdx.x picks a token, and blockIdx.y one of its heads: first the queries, then the keys, then the values. A
// thread has one column, and finds its RoPE partner through shared memory. The angles, the norm's scale and the page's
// address are computed before the wait.
template <DType kType, bool kInt8>
__global__ void __launch_bounds__(kMostColumns) qkv_to_cache(const __grid_constant__ QkvToCache qkv) {
  __shared__ float head[kMostColumns];
  const int token = blockIdx.x, column = threadIdx.x, size = qkv.size;
  const int plane = int(blockIdx.y) - qkv.heads;  // negative for a query
  const bool is_query = plane < 0, is_value = plane >= qkv.kv_heads;
  const int index = is_query ? blockIdx.y : plane % qkv.kv_heads, own_size = is_value ? qkv.value_size : size;
  const int query_stride = qkv.gates && !qkv.gate_columns ? 2 * size : size,
            stride = is_query ? query_stride : own_size;
  const float* const row = qkv.projected + size_t(token) * qkv.stride;
  const float *const keys = row + qkv.heads * query_stride, *const values = keys + qkv.kv_heads * size;
  const float* const first = is_query ? row : is_value && !qkv.values_are_keys ? values : keys;
  const float* const last_gates = values + qkv.kv_heads * qkv.value_size;
  const float* const own_gate = !qkv.gate_columns               ? first + index * stride + size + column
                                : qkv.gate_columns == qkv.heads ? last_gates + index
                                                                : last_gates + index * size + column;
  const void* norm = is_query ? qkv.query_norm : is_value ? nullptr : qkv.key_norm;
  const int norm_size = is_query ? qkv.query_norm_size : is_value ? size : qkv.key_norm_size;

  release_next();
  const bool rotated = !is_value && column < 2 * qkv.pairs, leads = column < qkv.pairs;
  const int pair = leads ? column : column - qkv.pairs;
  const float angle =
      rotated ? float(qkv.positions[token] + qkv.rope_offsets.at(token, pair)) * qkv.frequencies[pair] : 0;
  const int slot = qkv.slots[token];
  char* const page = is_query || slot < 0 ? nullptr : qkv.pages.page(slot / kPageTokens);
  const float scale = norm ? read_as_float(kType, norm, (index * size + column) % norm_size) + qkv.offset : 1;
  float sine, cosine;
  sincosf(angle, &sine, &cosine);
  await_previous();
  float x = column < own_size ? first[index * stride + column] : 0;
  const float gate = is_query && qkv.gates ? *own_gate : 0;
  if (norm || (is_value && qkv.norms_values)) {
    float squares = norm_size == size ? x * x : 0;
    for (int other = 0; norm_size != size && other < norm_size / size; ++other) {
      squares = fmaf(first[other * stride + column], first[other * stride + column], squares);
    }
    x = x * rsqrtf(block_sum(squares, column / 32, size / 32) / norm_size + qkv.epsilon) * scale;
  }
  x = x > qkv.clip ? qkv.clip : x < -qkv.clip ? -qkv.clip : x;  // Not fminf, which would swallow a NaN.
  if (is_value) x *= qkv.value_scale;
  head[column] = x;
  __syncthreads();
  if (rotated) {
    x = (x * cosine + (leads ? -head[column + qkv.pairs] : head[column - qkv.pairs]) * sine) * qkv.magnitude;
  }

  const size_t first_of_query = (size_t(token) * qkv.heads + index) * size;
  if (is_query && qkv.gates) qkv.gates[first_of_query + column] = gate;
  if constexpr (kInt8) {  // Each even warp takes a block of 64 columns.
    __syncthreads();
    head[column] = x;
    __syncthreads();
    if (column % kPageBlock >= 32) return;
    WarpBlock block{x, head[column + 32]};
    if (!is_value) block.rotate();
    if (is_query) block.write(kType, qkv.queries, first_of_query + column - lane());
    if (page) block.store(qkv.pages.int8_row(page, plane, slot % kPageTokens), column / kPageBlock);
  } else if (is_query) {
    write_rounded(kType, qkv.queries, first_of_query + column, x);
  } else if (slot >= 0) {
    write_rounded(kType, page + qkv.pages.offset_of(plane, slot % kPageTokens), column, x);
  }
}

}  // namespace

void launch_qkv_to_cache(const QkvToCache& qkv, Queue queue) {
  if (qkv.size % 32 || qkv.size > kMostColumns) throw Error("RoPE's kernel takes no heads of ", qkv.size, " columns");
  const Launch launch{dim3(qkv.tokens, qkv.heads + 2 * qkv.kv_heads), dim3(qkv.size), queue};
  with_dtype(qkv.dtype, [&](auto dtype) {
    with_int8(qkv.pages.block,
              [&](auto int8) { launch(qkv_to_cache<decltype(dtype)::value, decltype(int8)::value>, qkv); });
  });
}

}  // namespace jmo
