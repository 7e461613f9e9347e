// Attention over the paged KV cache: the general kernel, the merging of splits, and the choice among the kernels.
// token_attention.cu and wide_attention.cu have quicker ones for some sizes.
#include "cuda/online_softmax.cuh"

namespace jmo {
namespace {

constexpr int kMostSplits = 128, kMergeWarps = 8;

// A block computes kValueSize of the values' columns. All of this fits the 99 KiB that consumer cards give a block.
template <int kKeySize, int kValueSize, int kWarps, int kKeys>
struct Tiles {
  SharedTile<16 * kWarps, kKeySize> queries;
  SharedTile<kKeys, kKeySize> keys;
  SharedTile<kKeys, kValueSize> values;
};

// A warp's scores for one tile of keys. They have mma's layout, as its sums do.
template <DType kType, int kKeySize, int kValueSize, int kKeys>
struct WarpSoftmax : WarpSums<kType, kValueSize> {
  float score[kKeys / 8][4];

  template <class Queries>
  __device__ __forceinline__ void multiply_keys(Queries& queries, SharedTile<kKeys, kKeySize>& keys) {
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
#pragma unroll
    for (int i = 0; i < kKeys / 2; ++i) score[i / 4][i % 4] = 0;
#pragma unroll
    for (int k = 0; k < kKeySize / 16; ++k) {
      const uint4 q = load_matrices(queries.at(warp * 16 + lane % 16, 2 * k + lane / 16));
#pragma unroll
      for (int n = 0; n < kKeys / 16; ++n) {
        const uint4 key = load_matrices(keys.at(n * 16 + lane % 8 + lane / 16 * 8, 2 * k + lane / 8 % 2));
        mma<kType>(score[2 * n], q.x, q.y, q.z, q.w, key.x, key.y);
        mma<kType>(score[2 * n + 1], q.x, q.y, q.z, q.w, key.z, key.w);
      }
    }
  }

  // Adds one query's biases by distance to its scores, which are not yet scaled. `own` is the query's position, counted
  // from the tile's first key.
  __device__ __forceinline__ void add_biases(const Attention& a, int half, size_t row, int own) {
    const float unscaled = 1 / a.scale;
#pragma unroll
    for (int i = 0; i < kKeys / 4; ++i)
      score[i / 2][2 * half + i % 2] += unscaled * a.bias_of(row, own - int(i / 2 * 8 + lane() % 4 * 2 + i % 2));
  }

  // Turns one query's scores into weights. It sees the tile's keys from `first` to `last`.
  __device__ __forceinline__ void weigh(int half, int first, int last, float scale) {
    float next = this->peak[half];
#pragma unroll
    for (int i = 0; i < kKeys / 4; ++i) {
      const int key = i / 2 * 8 + threadIdx.x % 4 * 2 + i % 2;
      float& value = score[i / 2][2 * half + i % 2];
      value = key >= first && key <= last ? value * scale : -INFINITY;
      next = fmaxf(next, value);
    }
    next = fmaxf(next, __shfl_xor_sync(~0u, next, 1));
    next = fmaxf(next, __shfl_xor_sync(~0u, next, 2));
    this->raise_peak(half, next);
#pragma unroll
    for (int i = 0; i < kKeys / 4; ++i) {
      float& value = score[i / 2][2 * half + i % 2];
      value = exp2f(value - next);
      this->total[half] += value;
    }
  }

  __device__ __forceinline__ void multiply_values(SharedTile<kKeys, kValueSize>& values) {
#pragma unroll
    for (int k = 0; k < kKeys / 16; ++k) this->add(as_operand<kType>(score[2 * k], score[2 * k + 1]), values, 16 * k);
  }
};

// A block takes 16 queries for each warp, all of one KV head, and goes through the keys of a split in tiles of kKeys.
// blockIdx.x picks the queries, and for wide values a part of their columns; blockIdx.y the split; and blockIdx.z the
// sequence and the KV head. The next tile's keys load during this tile's softmax, and its values during its own scores.
// Only the page table and the pages' addresses are read before the wait.
template <DType kType, bool kInt8, int kKeySize, int kValueSize, int kWarps, int kKeys>
__global__ void __launch_bounds__(32 * kWarps) attend(const __grid_constant__ Attention a) {
  constexpr int kQueries = 16 * kWarps, kThreads = 32 * kWarps;
  extern __shared__ uint4 shared[];
  auto& tiles = *reinterpret_cast<Tiles<kKeySize, kValueSize, kWarps, kKeys>*>(shared);
  release_next();
  const int parts = a.value_size / kValueSize, offset = blockIdx.x % parts * kValueSize;
  const int sequence = blockIdx.z % a.sequences, kv_head = blockIdx.z / a.sequences, group = a.group();
  const int first_query = (gridDim.x - 1 - blockIdx.x) / parts * kQueries;  // The longest go first.
  const int start = a.starts[sequence], count = a.counts[sequence];
  const int real = min(count * group - first_query, kQueries),
            mine = first_query + threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4;
  const bool has_queries = int(threadIdx.x) / 32 * 16 < real;  // Other warps only help to load.
  const Splits splits(a, start, count);

  // A tile's page number is read one iteration before its address, so that neither load waits for the other.
  int first_key, end_key, base;  // of the split, and of its tile
  const char* page;              // of the tile that is loaded next
  int later_page;
  const auto find_page = [&](int at, int number) {
    page = at < end_key ? a.pages.page(number) : nullptr;
    later_page = a.page_of(sequence, at + kKeys);
  };
  const auto open_split = [&](int split) {
    const int split_start = (splits.first_page + split * splits.pages_each) * kPageTokens;
    first_key = max(split_start, a.first_visible(start + first_query / group)), base = first_key / kKeys * kKeys;
    end_key = real <= 0
                  ? 0
                  : min(split_start + splits.pages_each * kPageTokens, start + (first_query + real - 1) / group + 1);
    find_page(base, a.page_of(sequence, base));
  };
  const auto code_of = [](unsigned position, int column) { return position % kPageTokens * kKeySize + column; };
  const auto load = [&](auto& tile, int plane, int column, int at) {
    if (kInt8 && at < end_key) {
      tile.template each_unit<kThreads>([&](int row, int unit) {
        tile.template load_unit<kPageTokens * kKeySize>(row, unit, page + a.pages.offset_of(plane, 0),
                                                        code_of(at + row, column + 16 * unit),
                                                        at + row >= first_key && at + row < end_key);
      });
    } else if (at < end_key) {
      const char* const rows = page + a.pages.offset_of(plane, at % kPageTokens) + column * 2;
      tile.template load<kThreads>(first_key - at, end_key - at, [&](int row) { return rows + row * kKeySize * 2; });
    }
    commit_copies();
  };
  const auto await = [&](auto& tile, int column) {
    await_tile<kInt8>([&] {
      tile.template each_unit<kThreads>([&](int row, int unit) {
        tile.template widen_unit<kType>(row, unit, code_of(base + row, column + 16 * unit));
      });
    });
  };
  open_split(blockIdx.y);
  await_previous();

  for (int split = blockIdx.y; split < (splits.merged ? splits.used : 1); open_split(split += gridDim.y)) {
    if (base < end_key) {
      tiles.queries.template load<kThreads>(0, real, [&](int row) {
        return static_cast<const char*>(a.queries) +
               a.row_of(sequence, kv_head, first_query + min(row, real - 1)) * kKeySize * 2;
      });
    }
    load(tiles.keys, kv_head, 0, base);
    load(tiles.values, a.plane_of_values(kv_head), offset, base);

    WarpSoftmax<kType, kKeySize, kValueSize, kKeys> softmax;
    for (; base < end_key; base += kKeys) {
      const int next = base + kKeys;
      find_page(next, later_page);
      await(tiles.keys, 0);
      if (has_queries) softmax.multiply_keys(tiles.queries, tiles.keys);
      __syncthreads();
      load(tiles.keys, kv_head, 0, next);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int query = mine + 8 * half, position = start + query / group;
        const int last = query < count * group ? position : -1;
        if (kKeySize == kBiasedSize && a.biases && last >= 0)
          softmax.add_biases(a, half, a.row_of(sequence, kv_head, query), position - base);
        if (has_queries) softmax.weigh(half, a.first_visible(position) - base, last - base, a.scale * kLog2E);
      }
      await(tiles.values, offset);
      if (has_queries) softmax.multiply_values(tiles.values);
      __syncthreads();
      load(tiles.values, a.plane_of_values(kv_head), offset, next);
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int query = mine + 8 * half;
      softmax.write(a, half, query < a.tokens * group, a.row_of(sequence, kv_head, query), splits.number(split),
                    offset);
    }
  }
}

// Merges the splits of a decode step, and undoes any RoPE on the result. A block takes 64 columns of one query, and its
// warps share the splits. Each warp merges its own against their own peak, so one barrier is enough before the first
// warp merges the warps.
__global__ void __launch_bounds__(32 * kMergeWarps) merge_splits(const __grid_constant__ Attention a) {
  constexpr int kAtOnce = 4;
  __shared__ float4 of_warp[kMergeWarps][32];  // two sums, the peak and the total
  release_next();
  const int warp = threadIdx.x / 32, column = blockIdx.y * 64 + 2 * lane();
  const size_t row = blockIdx.x, stride = a.value_size + 2, at = row * a.value_size + column;
  const int sequence = blockIdx.x / a.heads, used = Splits(a, a.starts[sequence], a.counts[sequence]).used;
  const float* parts = a.partial + row * a.splits * stride;
  if (warp && warp >= used) return;
  const int turned = column - (a.value_size - a.rotated);
  const float2 turn =
      turned < 0 ? float2{} : reinterpret_cast<const float2*>(a.turns)[(sequence * a.rotated + turned) / 2];
  await_previous();
  const float2 gates = warp ? float2{} : gates_at(a, at);
  float4 own{0, 0, kNoPeak, 0};
  const auto add = [&](float4 part) {
    const float peak = fmaxf(own.z, part.z), kept = exp2f(own.z - peak), weight = exp2f(part.z - peak);
    own = {fmaf(weight, part.x, kept * own.x), fmaf(weight, part.y, kept * own.y), peak,
           fmaf(weight, part.w, kept * own.w)};
  };
#pragma unroll 1
  for (int first = warp; first < used; first += kAtOnce * kMergeWarps) {
    float2 sums[kAtOnce], softmax[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const float* const part = parts + min(first + i * kMergeWarps, used - 1) * stride;
      sums[i] = __ldcg(reinterpret_cast<const float2*>(part + column));
      softmax[i] = __ldcg(reinterpret_cast<const float2*>(part + a.value_size));
    }
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      if (first + i * kMergeWarps < used) add({sums[i].x, sums[i].y, softmax[i].x, softmax[i].y});
    }
  }
  of_warp[warp][lane()] = own;
  __syncthreads();
  if (warp) return;
  for (int other = 1; other < min(used, kMergeWarps); ++other) add(of_warp[other][lane()]);
  const float factor = normalizer(a, row, own.z, own.w);
  if (turned >= 0) own = {own.x * turn.x + own.y * turn.y, own.y * turn.x - own.x * turn.y};
  write_outputs(a, a.dtype, at, {own.x * factor, own.y * factor}, gates);
}

// Merges the splits of a prompt, which has many queries and at most 32 splits. A warp takes one query. Lane i computes
// the weight of split i, and then the lanes share the columns.
__global__ void __launch_bounds__(32 * kMergeWarps) merge_rows(const __grid_constant__ Attention a) {
  release_next();
  const int sequence = blockIdx.y, rows = a.tokens * a.heads, index = blockIdx.x * kMergeWarps + threadIdx.x / 32;
  const Splits splits(a, a.starts[sequence], a.counts[sequence]);
  if (!splits.merged && blockIdx.x) return;
  await_previous();
  if (!splits.merged || index >= rows) return;
  const size_t row = size_t(sequence) * rows + index, stride = (a.value_size + 2) / 2;
  const float2* const parts = reinterpret_cast<const float2*>(a.partial) + row * a.splits * stride;
  const float2 own = lane() < splits.used ? __ldcg(parts + (lane() + 1) * stride - 1) : float2{kNoPeak, 0};
  const float peak = warp_max(own.x), weight = exp2f(own.x - peak);
  const float share = weight * normalizer(a, row, peak, warp_sum(weight * own.y));
  for (int pair = lane(); pair < a.value_size / 2; pair += 32) {
    const size_t at = row * a.value_size + 2 * pair;
    const float2 gates = gates_at(a, at);
    float2 sums{};
#pragma unroll 4
    for (int split = 0; split < splits.used; ++split) {
      const float2 part = __ldcg(parts + split * stride + pair);
      const float factor = __shfl_sync(~0u, share, split);
      sums = {fmaf(factor, part.x, sums.x), fmaf(factor, part.y, sums.y)};
    }
    write_outputs(a, a.dtype, at, sums, gates);
  }
}

template <DType kType, bool kInt8, int kKeySize, int kValueSize, int kWarps = 4, int kKeys = kPageTokens>
void launch(const Attention& a, Queue queue) {
  const int tiles = (a.tokens * a.group() - 1) / (16 * kWarps) + 1;
  const dim3 grid(tiles * (a.value_size / kValueSize), blocks_for_splits(a), a.sequences * a.kv_heads);
  Launch{grid, 32 * kWarps, queue, sizeof(Tiles<kKeySize, kValueSize, kWarps, kKeys>)}(
      attend<kType, kInt8, kKeySize, kValueSize, kWarps, kKeys>, a);
}

template <DType kType, bool kInt8>
void launch(const Attention& a, Queue queue) {
  const auto sizes = std::pair(a.key_size, a.value_size);
  if (sizes == std::pair(64, 64)) return launch<kType, kInt8, 64, 64>(a, queue);
  if (sizes == std::pair(128, 128)) return launch<kType, kInt8, 128, 128>(a, queue);
  if (sizes == std::pair(192, 128)) return launch<kType, kInt8, 192, 128>(a, queue);
  if (sizes == std::pair(320, 256)) return launch<kType, kInt8, 320, 256, 4, 32>(a, queue);
  if (sizes == std::pair(512, 512)) return launch<kType, kInt8, 512, 256, 2, 32>(a, queue);
  throw Error("attention's kernel takes no keys of ", a.key_size, " columns with values of ", a.value_size);
}

}  // namespace

void launch_attention(const Attention& a, Queue queue) {
  if (const int most = a.tokens == 1 ? kMostSplits : 32; a.dtype == DType::kFloat32 || a.splits > most)
    throw Error("attention's kernel takes a 16-bit dtype and up to ", most, " splits");
  if (a.output_dtype != a.dtype && a.output_dtype != DType::kFloat32)
    throw Error("attention's kernel writes float32, or the dtype of its queries");
  if (a.biases && a.key_size != kBiasedSize)
    throw Error("attention's kernel takes no biases with keys of ", a.key_size);
  if (a.second_slots && (a.key_size != 512 || a.value_size != 512 || a.pages.planes != 1 || a.pages.block))
    throw Error("attention's kernel takes a second list only of latents of 512 columns, in 16 bits");
  if (a.turns && (a.tokens > 1 || a.splits == 1))
    throw Error("attention's kernel undoes RoPE only as it merges a step");
  if (!launch_token_attention(a, queue)) {
    if (a.slots) throw Error("attention's kernel takes no list of keys with ", a.key_size, " columns");
    if (!launch_wide_attention(a, queue))
      with_format(a.dtype, a.pages.block, [&](auto dtype, auto int8) { launch<dtype(), int8()>(a, queue); });
  }
  if (a.splits == 1) return;
  const dim3 grid = a.tokens == 1 ? dim3(a.sequences * a.heads, a.value_size / 64)
                                  : dim3((a.tokens * a.heads - 1) / kMergeWarps + 1, a.sequences);
  Launch{grid, 32 * kMergeWarps, queue.overlapping()}(a.tokens == 1 ? merge_splits : merge_rows, a);
}

}  // namespace jmo
