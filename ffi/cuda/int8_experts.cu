// The experts of a prompt with int8 activations: first gate and up with the activation, and then down.
//
// blockIdx.y picks a task, and blockIdx.x some strips of 32 rows. If a task has more tokens than the kernel has room
// for, blockIdx.z picks a part of them. The block goes along its rows a cell at a time. Its warps share the tokens'
// values in two buffers of shared memory, and each warp copies and decodes its own strip. For gate and up, neighbouring
// warps have the same rows of each. The values between up and down are stored already quantized.
#include <optional>

#include "cuda/chunk_product.cuh"
#include "cuda/int8_experts.h"

namespace jmo {
namespace {

constexpr int kQuantizeThreads = 128, kFewWarps = 4, kMostWarps = 8;

// Each token's sums take registers, and more registers leave fewer warps to hide the weights' latency. So there are
// three kernels, with room for 8, 32 and 64 tokens. All are launched over every task, and each skips the tasks whose
// count of tokens belongs to another.
constexpr int kFewTokens = kPassTokens, kSomeTokens = kTileTokens / 2;

// Quantizes x to int8. A block takes one token, and a warp 256 columns at a time.
__global__ void quantize_rows(const __grid_constant__ Shape shape, DType dtype, const void* from, QuantizedChunk* to) {
  const int64_t token = blockIdx.x;
  const int columns = shape.padded_hidden();
  for (int first = threadIdx.x / 32 * kCellColumns; first < columns; first += kQuantizeThreads / 32 * kCellColumns) {
    const int own = first + own_column();
    float value[8];
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int column = own + i / 4 * kQuadDistance + i % 4;
      value[i] = column < shape.hidden ? read_as_float(dtype, from, token * shape.hidden + column) : 0.f;
    }
    QuantizedChunk::write(to + token * (columns / kChunkColumns), own / kBlockColumns, value, own < columns);
  }
}

// What one launch multiplies, and how its blocks divide their shared memory.
struct Product {
  struct Side {
    Part part;
    Format format;
    int tile_bytes;
    int cell_bytes[2], code_bytes[2];  // of a whole cell, and of a tile's last
    int first_entry, entries, codebook_offset;
  } sides[2];
  int paired;  // 1 for gate and up
  int rows, columns, cells, segment_cells;
  int warps, rounds;     // A warp takes a strip in each round.
  uint32_t above, most;  // It takes the tasks with above < count <= most.
  int stored_bytes, warp_bytes, x_offset, shared_bytes;

  JMO_SHARED bool is_down() const { return sides[0].part == kDown; }
  JMO_SHARED int round_rows() const { return (warps >> paired) * kStripRows; }
  JMO_SHARED int result_stride() const { return warps * kStripRows + 4; }  // between tokens, in floats
};

// One cell of one round.
struct Turn {
  int top, cell;
};

template <int kTokens>
class BlockProduct {
  static constexpr int kGroups = kTokens / kPassTokens;
  using Sums = StripSums<kGroups>;

 public:
  // `places` is shared memory for each token's row of the input and of the output.
  __device__ __forceinline__ BlockProduct(const Batch& batch, const Product& product, const Task& task, uint2* places)
      : batch_(batch),
        product_(product),
        task_(task),
        places_(places),
        tokens_(min(kTokens, task.count - blockIdx.z * kTokens)),
        warp_(__shfl_sync(~0u, threadIdx.x / 32, 0)),
        side_(product.sides[warp_ & product.paired]),
        matrix_(task.part[side_.part]),
        end_(min(product.rows, (blockIdx.x + 1) * product.rounds * product.round_rows())) {}

  __device__ __forceinline__ void run() const {
    char* const own = shared_memory() + warp_ * product_.warp_bytes;
    // The shuffle keeps the format in a register. Otherwise each chunk waits to load it again.
    const Format format = bits_as<Format>(__shfl_sync(~0u, bits_as<uint32_t>(side_.format), 0));
    const StripCells cells{format, own, product_.stored_bytes,
                           reinterpret_cast<float*>(own + kStripTiles * product_.stored_bytes),
                           reinterpret_cast<uint32_t*>(shared_memory() + side_.codebook_offset)};
    Turn turn{int(blockIdx.x) * product_.rounds * product_.round_rows(), 0};
    start_weights(turn, cells);
    start_codebooks();
    find_places();
    await_previous();
    start_x(turn, 0);

    Sums sums = {};
    float4 totals[kGroups * kStripTiles];
#pragma unroll 1
    for (int buffer = 0, left = product_.segment_cells; turn.top < end_; buffer ^= 1) {
      const Turn next = after(turn);
      await_copies_of_warp();
      __syncthreads();
      start_x(next, buffer ^ 1);
      if (strip_top(turn) < end_) {
        add_cell(cells, turn, next, staged(buffer), sums);
        if (--left == 0 || !next.cell) {
          end_segment(sums, totals, turn.cell < product_.segment_cells, !next.cell);
          left = product_.segment_cells;
        }
        if (!next.cell) add_biases(turn, sums);
        if (!next.cell && product_.is_down()) write_y(turn, sums);
      }
      turn = next;
    }
    if (!product_.is_down()) write_hidden(sums);
  }

 private:
  template <class Body>
  __device__ __forceinline__ static void each_sum(Body body) {
#pragma unroll
    for (int i = 0; i < kGroups * kStripTiles; ++i) body(i / kStripTiles, i % kStripTiles);
  }
  __device__ __forceinline__ static float4 plus(float4 a, float4 b) {
    return {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w};
  }

  __device__ __forceinline__ Turn after(Turn turn) const {
    return turn.cell + 1 < product_.cells ? Turn{turn.top, turn.cell + 1} : Turn{turn.top + product_.round_rows(), 0};
  }
  __device__ __forceinline__ int strip_top(Turn turn) const {
    return turn.top + (warp_ >> product_.paired) * kStripRows;
  }
  __device__ __forceinline__ int columns(Turn turn) const {
    return min(kCellColumns, product_.columns - turn.cell * kCellColumns);
  }
  __device__ __forceinline__ char* staged(int buffer) const {
    return shared_memory() + product_.x_offset + buffer * staged_offset(kTokens);
  }
  // Of the strip's first tile.
  __device__ __forceinline__ const char* weights(Turn turn) const {
    return matrix_ + size_t(unsigned(strip_top(turn)) / kTileRows) * unsigned(side_.tile_bytes) +
           turn.cell * side_.cell_bytes[0];
  }

  __device__ __forceinline__ void find_places() const {
    if (threadIdx.x < tokens_) {
      const uint32_t at = task_.first + blockIdx.z * kTokens + threadIdx.x, choice = batch_.order[at];
      places_[threadIdx.x] = product_.is_down() ? uint2{at, choice} : uint2{choice / batch_.top_k, at};
    }
    __syncthreads();
  }

  __device__ __forceinline__ void start_codebooks() const {
#pragma unroll 1
    for (const Product::Side& side : product_.sides) {
#pragma unroll 1
      for (int at = 4 * threadIdx.x; at < side.entries; at += 4 * blockDim.x)
        copy_async(shared_memory() + side.codebook_offset + 4 * at, codebook_entries() + side.first_entry + at, true);
    }
  }

  __device__ __forceinline__ void start_weights(Turn turn, const StripCells& cells) const {
    if (strip_top(turn) >= end_) return;
    const bool last = turn.cell + 1 == product_.cells;
    const int own = 16 * lane(), bytes = side_.cell_bytes[last], codes = side_.code_bytes[last];
    const int moved = swizzled(cells.format.code, own) - own;
    const char* const from = weights(turn);
#pragma unroll 1
    for (int at = own; at < bytes; at += 16 * 32) {
      char* const to = cells.stored + at + (at < codes ? moved : 0);
      copy_async(to, from + at, true);
      copy_async(to + cells.stored_bytes, from + side_.tile_bytes + at, true);
    }
  }

  // Four threads copy a token's cell.
  __device__ __forceinline__ void start_x(Turn turn, int buffer) const {
    if (turn.top >= end_) return;
    constexpr int kCellBytes = staged_offset(1), kChunkBytes = sizeof(QuantizedChunk);
    const int own = 16 * quarter(), bytes = unsigned(columns(turn)) / kChunkColumns * kChunkBytes - own;
    const unsigned row_bytes = unsigned(product_.columns) / kChunkColumns * kChunkBytes;
    const char* const x = static_cast<const char*>(product_.is_down() ? batch_.hidden : batch_.x);
#pragma unroll 1
    for (unsigned token = threadIdx.x / 4; token < tokens_; token += blockDim.x / 4) {
      const char* const from = x + size_t(places_[token].x) * row_bytes + (turn.cell * kCellBytes + own);
      char* const to = staged(buffer) + staged_offset(token) + own;
#pragma unroll
      for (int at = 0; at < kCellBytes; at += 64) {
        if (at < bytes) copy_async(to + at, from + at, true);
      }
    }
  }

  // Adds one cell's product to the sums. The copy of the next cell starts, into the same shared memory, as soon as this
  // one's last chunk is in registers.
  __device__ __forceinline__ void add_cell(const StripCells& cells, Turn turn, Turn next, const char* x,
                                           Sums& sums) const {
    const int chunks = unsigned(columns(turn)) / kChunkColumns;
    cells.open(columns(turn));
    Sums products = {};
    int chunk = 0;
#pragma unroll 1
    do {
      const StripChunk decoded(cells, chunk);
      if (++chunk == chunks) {
        __syncwarp();
        start_weights(next, cells);
      }
      decoded.multiply(x, tokens_, products);
    } while (chunk < chunks);
    each_sum([&](int group, int tile) { sums[group][tile] = plus(sums[group][tile], products[group][tile]); });
  }

  // Adds a segment of columns (see formats/tiles.h) to the row's total. After the last segment, `sums` is the result.
  // `totals` is kept in local memory on purpose, since there are no registers to spare.
  __device__ __forceinline__ static void end_segment(Sums& sums, float4* totals, bool is_first, bool is_last) {
    totals += unknown(0);
    if (!is_first) {
      each_sum([&](int group, int tile) {
        sums[group][tile] = plus(totals[group * kStripTiles + tile], sums[group][tile]);
      });
    }
    if (is_last) return;
    each_sum([&](int group, int tile) {
      totals[group * kStripTiles + tile] = sums[group][tile];
      sums[group][tile] = {};
    });
  }

  __device__ __forceinline__ void add_biases(Turn turn, Sums& sums) const {
    if (!batch_.shape.biases) return;
    const float2* const biases =
        reinterpret_cast<const float2*>(matrix_ + size_t(product_.rows / kTileRows) * side_.tile_bytes);
    const float2* const own = biases + strip_top(turn) / 2 + row_pair();
    const float2 bias[kStripTiles] = {own[0], own[kTileRows / 2]};
    each_sum([&](int group, int tile) {
      sums[group][tile] = plus(sums[group][tile], {bias[tile].x, bias[tile].x, bias[tile].y, bias[tile].y});
    });
  }

  // `row(token)` is where the strip's results for one start.
  template <class RowOf>
  __device__ __forceinline__ void write(const Sums& sums, RowOf row) const {
#pragma unroll
    for (int i = 0; i < 2 * kGroups; ++i) {
      const int token = i / 2 * kPassTokens + 2 * quarter() + i % 2;
      if (token >= tokens_) continue;
      float2* const to = reinterpret_cast<float2*>(row(token)) + row_pair();
#pragma unroll
      for (int tile = 0; tile < kStripTiles; ++tile) {
        const float4 sum = sums[i / 2][tile];
        to[tile * kTileRows / 2] = i % 2 ? float2{sum.y, sum.w} : float2{sum.x, sum.z};
      }
    }
  }

  __device__ __forceinline__ void write_y(Turn turn, Sums& sums) const {
    float* const y = batch_.y + strip_top(turn);
    write(sums, [&](int token) { return y + size_t(places_[token].y) * unsigned(product_.rows); });
    each_sum([&](int group, int tile) { sums[group][tile] = {}; });
  }

  // Applies the activation, and stores the result in int8. The sums pass through shared memory, which the weights no
  // longer need, so that a thread gets both gate and up. One token's values for a strip are one block of int8 codes.
  __device__ __forceinline__ void write_hidden(const Sums& sums) const {
    static_assert(kStripRows == kBlockColumns);
    float* const results = reinterpret_cast<float*>(shared_memory());
    __syncthreads();
    write(sums, [&](int token) { return results + token * product_.result_stride() + warp_ * kStripRows; });
    __syncthreads();
    const int top = strip_top({int(blockIdx.x) * product_.round_rows()}), paired = product_.paired;
    if (top >= end_) return;
    const Activation& activation = batch_.shape.activation;
#pragma unroll 1
    for (int first = (warp_ & paired) * kPassTokens; first < tokens_; first += kPassTokens << paired) {
      const int token = min(first + int(row_pair()), tokens_ - 1);
      const int at = token * product_.result_stride() + (warp_ & ~paired) * kStripRows + 4 * quarter();
      float value[8], up[8];
      read_quads(DType::kFloat32, results, at, value);
      read_quads(DType::kFloat32, results, at + paired * kStripRows, up);
#pragma unroll
      for (int i = 0; i < 8; ++i) value[i] = activation.of(value[i]) * (paired ? activation.multiplier(up[i]) : 1.f);
      auto* const hidden = static_cast<QuantizedChunk*>(batch_.hidden);
      QuantizedChunk::write(hidden + size_t(places_[token].y) * (product_.rows / kChunkColumns), top / kBlockColumns,
                            value, first + row_pair() < tokens_);
    }
  }

  const Batch& batch_;
  const Product& product_;
  const Task& task_;
  uint2* const places_;
  const int tokens_, warp_;
  const Product::Side& side_;
  const char* const matrix_;
  const int end_;  // of the block's rows
};

// Blocks without work do not wait for the kernel before, so from Hopper on they pass while it ends.
template <int kTokens>
__global__ void __launch_bounds__(32 * kMostWarps, kTokens == kFewTokens    ? 3
                                                   : kTokens == kSomeTokens ? 2
                                                                            : 1)
    // Blocks with no work leave without waiting for the previous kernel, so from Hopper on they are gone before it
    // ends. The first block always waits; see Queue.
    multiply_tasks(const __grid_constant__ Batch batch, const __grid_constant__ Product product) {
  __shared__ uint2 places[kTokens];
  release_next();
  const Task& task = batch.tasks[blockIdx.y];
  if (task.count > max(product.above, blockIdx.z * kTokens) && task.count <= product.most) {
    BlockProduct<kTokens>(batch, product, task, places).run();
  } else if (blockIdx.x + blockIdx.y + blockIdx.z == 0) {
    await_previous();
  }
}

Product product_of(const Shape& shape, const Kind& kind, bool is_down, int tokens, int warps) {
  const Part last = is_down ? kDown : kUp, first = is_down ? kDown : Part(shape.first_part());
  const int width = round_up(kind.width, kSums);
  Product product{.paired = first != last,
                  .rows = is_down ? shape.padded_hidden() : width,
                  .columns = is_down ? width : shape.padded_hidden(),
                  .warps = warps};
  product.cells = (product.columns + kCellColumns - 1) / kCellColumns;
  // Segments of one cell are added in the order of a single segment's cells.
  product.segment_cells = product.cells <= kSegments ? kSegments : segment_columns(product.columns) / kCellColumns;

  // Down's rows are short, so a block takes several rounds to be worth its start.
  product.rounds = is_down ? std::max(1, (tokens == kFewTokens ? 4 : 8) / product.cells) : 1;

  int numbers = 0;
  for (const Format format : {kind.format[first], kind.format[last]}) {
    const int steps = kCellColumns / StripCells::step_columns(format);
    numbers = std::max(numbers, steps * StripCells::step_numbers(format.has_minimums()));
    product.stored_bytes = std::max(product.stored_bytes, Cell{format, kCellColumns}.bytes());
  }
  product.warp_bytes = kStripTiles * product.stored_bytes + numbers * sizeof(float);
  product.x_offset = warps * product.warp_bytes;
  int end = product.x_offset + 2 * staged_offset(tokens);
  for (int index = 0; index <= product.paired; ++index) {
    const Format format = kind.format[first + index];
    const Cell whole{format, kCellColumns}, rest{format, product.columns - (product.cells - 1) * kCellColumns};
    Product::Side& side = product.sides[index];
    side = {Part(first + index),
            format,
            Tile{format, product.columns}.bytes(),
            {whole.bytes(), rest.bytes()},
            {whole.scales_offset(), rest.scales_offset()}};
    if (index && format.code == product.sides[0].format.code) {
      side.codebook_offset = product.sides[0].codebook_offset;
    } else if (has_codebook(format.code)) {
      const Codebook book = traits_of(format.code).book;
      side.first_entry = book.first, side.entries = book.entries(), side.codebook_offset = end;
      end += book.entries() * sizeof(uint32_t);
    }
  }
  product.shared_bytes = std::max<int>(end, is_down ? 0 : tokens * product.result_stride() * sizeof(float));
  return product;
}

template <int kTokens>
void launch(const Batch& batch, Product product, int above, int most, int tasks, Queue queue) {
  product.above = above, product.most = most;
  const int block_rows = product.rounds * product.round_rows();
  const dim3 grid((product.rows + block_rows - 1) / block_rows, tasks, most / kTokens);
  Launch{grid, 32 * product.warps, queue, size_t(product.shared_bytes)}(multiply_tasks<kTokens>, batch, product);
}

// The kernel with room for 64 tokens decodes each weight half as often as the one for 32. It is quicker only if a
// multiprocessor can hold kMostWarps of its warps. Otherwise this returns nothing.
std::optional<Product> for_whole_tasks(const Shape& shape, const Kind& kind, bool is_down) {
  const DeviceProfile& device = device_profile();
  const int most = std::min(kSharedBytesOfAnyCard, device.shared_bytes_of_block);
  for (const int warps : {kFewWarps, kMostWarps}) {
    const Product product = product_of(shape, kind, is_down, kTileTokens, warps);
    const int room = warps == kFewWarps ? std::min(most, device.shared_bytes_of_half()) : most;
    if (product.shared_bytes + kTileTokens * int(sizeof(uint2)) <= room) return product;
  }
  return {};
}

}  // namespace

bool takes_int8_tiles(const Kind& kind) {
  return std::ranges::all_of(kind.format, [](Format format) { return format.tiled && is_integer(format.code); });
}

void launch_quantize_rows(const Shape& shape, const Call& call, void* x) {
  const Launch launch{dim3(call.tokens), kQuantizeThreads, static_cast<cudaStream_t>(call.stream)};
  launch(quantize_rows, shape, call.x_dtype, call.x, static_cast<QuantizedChunk*>(x));
}

void launch_int8_experts(const Batch& batch, const Kind& kind, int tasks, cudaStream_t stream) {
  Queue queue = stream;
  for (const bool is_down : {false, true}) {
    const auto with_room = [&](int tokens) { return product_of(batch.shape, kind, is_down, tokens, kFewWarps); };
    const std::optional<Product> whole = for_whole_tasks(batch.shape, kind, is_down);
    launch<kFewTokens>(batch, with_room(kFewTokens), 0, kFewTokens, tasks, queue);
    queue = queue.overlapping();
    launch<kSomeTokens>(batch, with_room(kSomeTokens), kFewTokens, whole ? kSomeTokens : kTileTokens, tasks, queue);
    if (whole) launch<kTileTokens>(batch, *whole, kSomeTokens, kTileTokens, tasks, queue);
  }
}

}  // namespace jmo
