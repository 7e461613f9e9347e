// Attention for one token of each sequence, over its pages or over a list of its keys.
//
// One token has too few queries to give each warp some, so a block's warps share 16 of them. Each warp scores eight
// keys of a tile, and then sums its own columns of all the tile's values. attention.cu merges the splits.
#include "cuda/online_softmax.cuh"

namespace jmo {
namespace {

constexpr int kQueries = 16;

// A latent's values are its key's first columns, and are loaded once.
template <int kKeySize, int kValueSize, int kWarps>
struct Tiles {
  static constexpr int kKeys = 8 * kWarps;
  static constexpr bool kIsLatent = kKeySize != kValueSize;

  SharedTile<kQueries, kKeySize> queries;
  SharedTile<kKeys, kKeySize> planes[kIsLatent ? 1 : 2];
  float scores[kQueries][kKeys + 8];  // The padding keeps the rows in different banks.

  __device__ __forceinline__ auto& keys() { return planes[0]; }
  __device__ __forceinline__ auto& values() { return planes[!kIsLatent]; }

  template <DType kType>
  __device__ __forceinline__ void score_keys() {
    const int first = threadIdx.x / 32 * 8;
    float sum[2][4] = {};
#pragma unroll
    for (int chunk = 0; chunk < kKeySize / 8; chunk += 4) {
      const uint4 key = load_matrices(keys().at(first + lane() % 8, chunk + lane() / 8));
      const uint4 low = load_matrices(queries.at(lane() % 16, chunk + lane() / 16));
      const uint4 high = load_matrices(queries.at(lane() % 16, chunk + 2 + lane() / 16));
      mma<kType>(sum[0], low.x, low.y, low.z, low.w, key.x, key.y);
      mma<kType>(sum[1], high.x, high.y, high.z, high.w, key.z, key.w);
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      pair(half, first) = {sum[0][2 * half] + sum[1][2 * half], sum[0][2 * half + 1] + sum[1][2 * half + 1]};
    }
  }

  __device__ __forceinline__ void read_scores(float (&to)[kKeys / 8][4]) {
#pragma unroll
    for (int i = 0; i < kKeys / 4; ++i) {
      const float2 both = pair(i % 2, i / 2 * 8);
      to[i / 2][i % 2 * 2] = both.x, to[i / 2][i % 2 * 2 + 1] = both.y;
    }
  }

 private:
  // This thread's two scores among eight keys, in the layout of mma's result.
  __device__ __forceinline__ float2& pair(int half, int first) {
    return reinterpret_cast<float2&>(scores[lane() / 4 + 8 * half][first + lane() % 4 * 2]);
  }
};

template <DType kType, int kKeySize, int kValueSize, int kWarps>
__global__ void __launch_bounds__(32 * kWarps, kKeySize > kValueSize ? 1 : 2) attend_token(const __grid_constant__ Attention a) {
  using Own = Tiles<kKeySize, kValueSize, kWarps>;
  constexpr int kKeys = Own::kKeys, kColumns = kValueSize / kWarps, kKeySharing = 4, kQuerySharing = 2 * kWarps;
  extern __shared__ uint4 shared[];
  Own& tiles = *reinterpret_cast<Own*>(shared);
  release_next();
  const int sequence = blockIdx.z % a.sequences, kv_head = blockIdx.z / a.sequences, group = a.group();
  const int position = a.starts[sequence], count = a.counts[sequence], first_query = blockIdx.x * kQueries;
  const Splits splits(a, position, count);
  const int used = a.splits == 1 ? 1 : splits.used;
  if (blockIdx.y && blockIdx.y >= used) return;  // At once, to make room for later kernels.
  if (!used) return await_previous();

  const int own_row = threadIdx.x / kKeySharing, offset = threadIdx.x / 32 * kColumns;
  const size_t to_values = a.values_at(0, kv_head, 0) - a.keys_at(0, kv_head, 0);
  int first_key, end_key, base;  // of the split, and of its tile
  const char* key;               // this thread's row of the tile that is loaded next, unless the query cannot see it
  const auto open_split = [&](int split) {
    const int start = (splits.first_page + split * splits.pages_each) * kPageTokens;
    first_key = max(start, a.first_visible(position)), base = first_key / kKeys * kKeys;
    end_key = count ? min(start + splits.pages_each * kPageTokens, position + 1) : 0;
  };
  const auto find_key = [&](int index) {
    key = nullptr;
    if (index < first_key || index >= end_key) return;
    const int slot = a.slots ? a.slots[size_t(sequence) * a.most_slots + index] : index;
    key = a.keys_at(a.slots ? slot / kPageTokens : a.page_of(sequence, index), kv_head, slot);
  };
  const auto load = [&](auto& tile, int at, size_t plane) {
    const char* const source = key ? key + plane : static_cast<const char*>(a.cache);
    if (at < end_key) tile.template load_row<kKeySharing>(own_row, source, key != nullptr);
  };
  const auto load_first_tile = [&] {
    find_key(base + own_row);
    load(tiles.keys(), base, 0);
    if (!Own::kIsLatent) load(tiles.values(), base, to_values);
  };

  // Earlier steps wrote all keys but the token's own, so those load before the wait. A list is known only after it.
  open_split(blockIdx.y);
  bool is_loaded = !a.slots && base + own_row != position;
  if (is_loaded) load_first_tile();
  const int loaded_query = threadIdx.x / kQuerySharing, queries = min(group - first_query, kQueries);
  const size_t first_row = size_t(sequence) * a.heads + kv_head * group + first_query;
  const char* const query =
      static_cast<const char*>(a.queries) + (first_row + min(loaded_query, queries - 1)) * kKeySize * 2;
  await_previous();
  if (count) tiles.queries.template load_row<kQuerySharing>(loaded_query, query, loaded_query < queries);

  for (int split = blockIdx.y; split < used; is_loaded = false, open_split(split += gridDim.y)) {
    if (!is_loaded) load_first_tile();
    commit_copies(), commit_copies();  // The second group is empty, so that the tile's copies are the earlier ones.
    WarpSoftmax<kType, kKeySize, kColumns, kKeys> softmax;
    for (; base < end_key; base += kKeys) {
      find_key(base + kKeys + own_row);
      await_earlier_copies();
      tiles.template score_keys<kType>();
      __syncthreads();
      if (!Own::kIsLatent) load(tiles.keys(), base + kKeys, 0), commit_copies();
      tiles.read_scores(softmax.score);
#pragma unroll
      for (int half = 0; half < 2; ++half) softmax.weigh(half, first_key - base, end_key - 1 - base, a.scale * kLog2E);
      if (!Own::kIsLatent) await_earlier_copies();
      softmax.multiply_values(tiles.values(), offset);
      __syncthreads();
      load(tiles.values(), base + kKeys, to_values), commit_copies();
      if (Own::kIsLatent) commit_copies();
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int own = lane() / 4 + 8 * half;
      softmax.write(a, half, own < queries, first_row + own, split, offset);
    }
  }
}

template <int kKeySize, int kValueSize, int kWarps>
bool launch_if_sized(const Attention& a, Queue queue) {
  if (a.key_size != kKeySize || a.value_size != kValueSize) return false;
  const dim3 grid((a.group() + kQueries - 1) / kQueries, blocks_for_splits(a), a.sequences * a.kv_heads);
  Launch{grid, 32 * kWarps, queue, sizeof(Tiles<kKeySize, kValueSize, kWarps>)}(
      a.dtype == DType::kBFloat16 ? attend_token<DType::kBFloat16, kKeySize, kValueSize, kWarps>
                                  : attend_token<DType::kFloat16, kKeySize, kValueSize, kWarps>,
      a);
  return true;
}

}  // namespace

bool launch_token_attention(const Attention& a, Queue queue) {
  return a.tokens == 1 &&
         (launch_if_sized<128, 128, 8>(a, queue) || launch_if_sized<256, 256, 8>(a, queue) ||
          launch_if_sized<512, 512, 4>(a, queue) || (a.planes == a.kv_heads && launch_if_sized<576, 512, 8>(a, queue)));
}

}  // namespace jmo
