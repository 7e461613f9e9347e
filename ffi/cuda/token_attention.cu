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
__global__ void __launch_bounds__(32 * kWarps) attend_token(const __grid_constant__ Attention a) {
  using Own = Tiles<kKeySize, kValueSize, kWarps>;
  constexpr int kKeys = Own::kKeys, kColumns = kValueSize / kWarps, kKeySharing = 4, kQuerySharing = 2 * kWarps;
  extern __shared__ uint4 shared[];
  Own& tiles = *reinterpret_cast<Own*>(shared);
  release_next();
  const int sequence = blockIdx.z % a.sequences, kv_head = blockIdx.z / a.sequences, group = a.group();
  const int position = a.starts[sequence], count = a.counts[sequence], first_query = blockIdx.x * kQueries;
  const Splits splits(a, position, count);
  const int used = a.splits == 1 ? 1 : splits.used;
  if (blockIdx.y >= used) return await_previous();

  const int own_row = threadIdx.x / kKeySharing, offset = threadIdx.x / 32 * kColumns;
  const size_t to_values = a.values_at(0, kv_head, 0) - a.keys_at(0, kv_head, 0);
  const auto key_at = [&](int index) {
    if (!a.slots) return a.keys_at(a.page_of(sequence, index), kv_head, index);
    const int slot = a.slots[size_t(sequence) * a.most_slots + index];
    return a.keys_at(slot / kPageTokens, kv_head, slot);
  };
  const auto start_of = [&](int split) { return (splits.first_page + split * splits.pages_each) * kPageTokens; };
  if (const int index = start_of(blockIdx.y) + own_row; !a.slots && index < position) {
    const char* const key = key_at(index);
    for (int at = threadIdx.x % kKeySharing * 128; at < 2 * kKeySize; at += kKeySharing * 128)
      prefetch_to_l2(key + at), prefetch_to_l2(key + to_values + at);
  }
  await_previous();

  const int loaded_query = first_query + threadIdx.x / kQuerySharing;
  const size_t query_row = a.row_of(sequence, kv_head, min(loaded_query, group - 1));
  if (count) {
    tiles.queries.template load_row<kQuerySharing>(loaded_query - first_query,
                                                   static_cast<const char*>(a.queries) + query_row * kKeySize * 2,
                                                   loaded_query < group);
  }
  for (int split = blockIdx.y; split < used; split += gridDim.y) {
    const int first_key = max(start_of(split), a.first_visible(position));
    const int end_key = count ? min(start_of(split + 1), position + 1) : 0;
    const char* key = nullptr;  // this thread's row of the tile that is loaded next, unless the query cannot see it
    const auto find_key = [&](int base) {
      key = base + own_row >= first_key && base + own_row < end_key ? key_at(base + own_row) : nullptr;
    };
    const auto load = [&](auto& tile, int base, size_t plane) {
      const char* const source = key ? key + plane : static_cast<const char*>(a.cache);
      if (base < end_key) tile.template load_row<kKeySharing>(own_row, source, key != nullptr);
      commit_copies();
    };
    int base = first_key / kKeys * kKeys;
    find_key(base);
    load(tiles.keys(), base, 0);
    Own::kIsLatent ? commit_copies() : load(tiles.values(), base, to_values);

    WarpSoftmax<kType, kKeySize, kColumns, kKeys> softmax;
    for (; base < end_key; base += kKeys) {
      find_key(base + kKeys);
      await_earlier_copies();
      tiles.template score_keys<kType>();
      __syncthreads();
      if (!Own::kIsLatent) load(tiles.keys(), base + kKeys, 0);
      tiles.read_scores(softmax.score);
#pragma unroll
      for (int half = 0; half < 2; ++half) softmax.weigh(half, first_key - base, end_key - 1 - base, a.scale * kLog2E);
      if (!Own::kIsLatent) await_earlier_copies();
      softmax.multiply_values(tiles.values(), offset);
      __syncthreads();
      load(tiles.values(), base + kKeys, to_values);
      if (Own::kIsLatent) commit_copies();  // An empty group, so that the tile's copies are the earlier ones.
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int query = first_query + lane() / 4 + 8 * half;
      softmax.write(a, half, query < group, a.row_of(sequence, kv_head, query), split, offset);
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
