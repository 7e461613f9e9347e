// An adapter's term in a kernel of its own, after the dense layer's. A packed layer with one token does not need it:
// see linear_one.cuh.
#include "cuda/low_rank.cuh"

namespace jmo {
namespace {

constexpr int kWarps = 8, kThreads = 32 * kWarps;

__global__ void blank(uint32_t* words, int count) {
  const int at = blockIdx.x * kThreads + threadIdx.x;
  if (at < count) words[at] = kBlank;
}

// The first blocks compute `inner`, and the others each add the term to kThreads rows of y; see LowRank. The token
// varies fastest along the grid, so neighbouring blocks read the same weights.
__global__ void __launch_bounds__(kThreads)
    add_term(const __grid_constant__ Linear linear, const __grid_constant__ LowRank adapter) {
  extern __shared__ float partial[];
  release_next();
  const int token = blockIdx.x % linear.tokens, block = blockIdx.x / linear.tokens;
  const int rows = linear.matrix.rows(), columns = linear.matrix.columns();
  if (block < adapter.down_blocks()) {
    return multiply_down(adapter, columns, token, block, partial, [&](int span, float (&value)[8]) {
      await_previous();
      read_quads(linear.x_dtype, linear.x, token * columns + column_in_span(span, columns), value);
    });
  }
  const int row = (block - adapter.down_blocks()) * kThreads + thread_index(), real_row = min(row, rows - 1);
  prefetch_up(adapter, real_row);
  await_previous();
  float* const y = linear.y + size_t(token) * rows + row;
  const float before = row < rows ? *y : 0, term = multiply_up(adapter, token, real_row);
  if (row < rows) *y = before + term;
}

}  // namespace

void launch_blank(void* memory, size_t bytes, cudaStream_t stream) {
  const int count = bytes / sizeof(uint32_t);
  Launch{dim3((count + kThreads - 1) / kThreads), kThreads, stream}(blank, static_cast<uint32_t*>(memory), count);
}

void launch_low_rank(const Linear& linear, const LowRank& adapter, Queue queue) {
  const int blocks = adapter.down_blocks() + (linear.matrix.rows() + kThreads - 1) / kThreads;
  const size_t spans = (linear.matrix.columns() + kCellColumns - 1) / kCellColumns;
  const size_t shared_bytes = spans * LowRank::kRanksPerBlock * sizeof(float);
  Launch{dim3(blocks * linear.tokens), dim3(32, kWarps), queue, shared_bytes}(add_term, linear, adapter);
}

}  // namespace jmo
