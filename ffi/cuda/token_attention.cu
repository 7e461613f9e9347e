// Attention for one token of each sequence, over its pages or over a list of its keys.
//
// One token has too few queries to give each warp its own, so all the warps of a block share up to 16 queries of one KV
// head. For each tile of keys, a warp scores eight of the keys. It then sums its own columns of all the tile's values.
// attention.cu merges the splits.
#include <climits>

#include "cuda/drafts.h"
#include "cuda/online_softmax.cuh"

namespace jmo {
namespace {

constexpr int kQueries = 16, kAddressesInLine = 16;

// A block's shared memory. With kLatent, the values are the keys' first columns, so they are loaded only once.
template <int kKeySize, int kValueSize, int kWarps, bool kLatent>
struct Tiles {
  static constexpr int kKeys = 8 * kWarps;
  static constexpr bool kIsLatent = kLatent;

  SharedTile<kQueries, kKeySize> queries;
  SharedTile<kKeys, kKeySize> own_keys;
  std::conditional_t<kIsLatent, uint4, SharedTile<kKeys, kValueSize>> own_values;
  uint4 weights[kQueries][kWarps + 1];  // The padding keeps the rows in different banks.
  alignas(16) float peaks[kQueries][kWarps];

  __device__ __forceinline__ auto& keys() { return own_keys; }
  __device__ __forceinline__ auto& values() {
    if constexpr (kIsLatent) {
      return own_keys;
    } else {
      return own_values;
    }
  }

  // Scores the warp's eight keys, in the layout of mma's result, and publishes their peaks. The tile's keys outside
  // [first, end) are masked. The biases have the scores' layout, and are scaled already.
  template <DType kType>
  __device__ __forceinline__ void score(float (&scores)[4], int first, int end, float scale, const float (&biases)[4]) {
    const int warp = threadIdx.x / 32;
    float sum[2][4] = {};
    // Unrolled further, it would wait longer for its instructions than it saves.
#pragma unroll 2
    for (int chunk = 0; chunk < kKeySize / 8; chunk += 4) {
      const uint4 key = load_matrices(keys().at(8 * warp + lane() % 8, chunk + lane() / 8));
      const uint4 low = load_matrices(queries.at(lane() % 16, chunk + lane() / 16));
      const uint4 high = load_matrices(queries.at(lane() % 16, chunk + 2 + lane() / 16));
      mma<kType>(sum[0], low.x, low.y, low.z, low.w, key.x, key.y);
      mma<kType>(sum[1], high.x, high.y, high.z, high.w, key.z, key.w);
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int key = 8 * warp + lane() % 4 * 2 + i % 2;
      scores[i] = key >= first && key < end ? (sum[0][i] + sum[1][i]) * scale : -INFINITY;
      if (kKeySize == kBiasedSize) scores[i] += biases[i];
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float peak = fmaxf(scores[2 * half], scores[2 * half + 1]);
      peak = fmaxf(peak, __shfl_xor_sync(~0u, peak, 1));
      peak = fmaxf(peak, __shfl_xor_sync(~0u, peak, 2));
      if (lane() % 4 == 0) peaks[lane() / 4 + 8 * half][warp] = peak;
    }
  }

  // After a barrier: turns the warp's scores into weights.
  template <DType kType, class Sums>
  __device__ __forceinline__ void weigh(const float (&scores)[4], Sums& sums) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int query = lane() / 4 + 8 * half;
      float peak = sums.peak[half];
#pragma unroll
      for (int warp = 0; warp < kWarps; ++warp) peak = fmaxf(peak, peaks[query][warp]);
      sums.raise_peak(half, peak);
      reinterpret_cast<uint32_t*>(weights[query])[threadIdx.x / 32 * 4 + lane() % 4] =
          pack<kType>(exp2f(scores[2 * half] - peak), exp2f(scores[2 * half + 1] - peak));
    }
  }

  // After another barrier: adds the tile's weighted values to the sums. An mma with a matrix of ones gives the weights'
  // total.
  template <DType kType, class Sums>
  __device__ __forceinline__ void add_values(Sums& sums, int offset) {
    const uint32_t ones = pack<kType>(1, 1);
    float totals[4] = {};
#pragma unroll 2
    for (int first = 0; first < kKeys; first += 16) {
      const uint4 own = load_matrices(&weights[lane() % 16][first / 8 + lane() / 16]);
      mma<kType>(totals, own.x, own.y, own.z, own.w, ones, ones);
      sums.add(own, values(), first, offset);
    }
    sums.total[0] += totals[0] / 4, sums.total[1] += totals[2] / 4;
  }
};

// blockIdx.x picks 16 queries, blockIdx.y a split, and blockIdx.z the sequence and the KV head. Four threads load each
// key.
template <DType kType, bool kInt8, int kKeySize, int kValueSize, int kWarps, bool kLatent>
__global__ void __launch_bounds__(32 * kWarps, 2) attend_token(const __grid_constant__ Attention a) {
  using Own = Tiles<kKeySize, kValueSize, kWarps, kLatent>;
  constexpr int kKeys = Own::kKeys, kColumns = kValueSize / kWarps, kKeySharing = 4, kQuerySharing = 2 * kWarps;
  constexpr bool kTakesTwoLists = kLatent && kKeySize == kValueSize && !kInt8;
  extern __shared__ uint4 shared[];
  Own& tiles = *reinterpret_cast<Own*>(shared);
  release_next();
  const int sequence = blockIdx.z % a.sequences, kv_head = blockIdx.z / a.sequences, group = a.group();
  const int position = a.starts[sequence], count = a.counts[sequence], first_query = blockIdx.x * kQueries;
  const Splits splits(a, position, count);
  const int used = splits.merged ? splits.used : 1;
  if (blockIdx.y && blockIdx.y >= used) return;  // At once, to make room for later kernels.
  if (!used) return await_previous();

  const int own_row = threadIdx.x / kKeySharing, offset = threadIdx.x / 32 * kColumns;
  const int to_values = a.pages.offset_of(a.plane_of_values(0), 0);
  int first_key, end_key, base;  // of the split, and of its tile
  const char* key;               // this thread's row of the tile that is loaded next, unless the query cannot see it
  unsigned code;                 // With int8 pages, `key` is the row's plane, and this is its first code's index there.
  int later_slot;                // Read one tile before its page's address, so neither load waits for the other.
  const auto open_split = [&](int split) {
    const int start = (splits.first_page + split * splits.pages_each) * kPageTokens;
    first_key = max(start, a.first_visible(position)), base = first_key / kKeys * kKeys;
    end_key = count ? min(start + splits.pages_each * kPageTokens, position + 1) : 0;
  };
  const int first_length = kTakesTwoLists && a.second_slots ? a.first_lengths[sequence] : INT_MAX;
  // Returns -1 for a key that the query cannot see, and -2 - slot for one in the second list.
  const auto slot_of = [&](int index) {
    if (index < first_key || index >= end_key) return -1;
    if (kTakesTwoLists && index >= first_length)
      return -2 - a.second_slots[size_t(sequence) * a.most_second_slots + index - first_length];
    return a.slots ? a.slots[size_t(sequence) * a.most_slots + index]
                   : a.page_of(sequence, index) * kPageTokens + index % kPageTokens;
  };
  const auto find_key = [&](int at, int slot) {
    key = slot < 0 ? nullptr
                   : a.pages.page(slot / kPageTokens) + a.pages.offset_of(kv_head, kInt8 ? 0 : slot % kPageTokens);
    if (const Pages& second = a.second_pages; kTakesTwoLists && slot < -1)
      key = second.page((-2 - slot) / second.rows) + second.offset_of(0, (-2 - slot) % second.rows);
    code = unsigned(slot) % kPageTokens * kKeySize;
    later_slot = slot_of(at + kKeys + own_row);
  };
  const auto find_first_key = [&] { find_key(base, slot_of(base + own_row)); };
  const auto load = [&](auto& tile, int at, int plane) {
    const char* const source = key ? key + plane : static_cast<const char*>(a.queries);  // which is not read
    if (kInt8 && at < end_key) {
      tile.template each_unit_of_row<kKeySharing>([&](int unit) {
        tile.template load_unit<kPageTokens * kKeySize>(own_row, unit, source, code + 16 * unit, key != nullptr);
      });
    } else if (at < end_key) {
      tile.template load_row<kKeySharing>(own_row, source, key != nullptr);
    }
  };
  const auto widen = [&](auto& tile, unsigned first_code) {
    tile.template each_unit_of_row<kKeySharing>(
        [&](int unit) { tile.template widen_unit<kType>(own_row, unit, first_code + 16 * unit); });
  };
  const auto load_first_tile = [&] {
    load(tiles.keys(), base, 0);
    if (!Own::kIsLatent) load(tiles.values(), base, to_values);
  };

  // Earlier steps wrote all keys but those of this token and of any drafts before it. So the older keys of the first
  // tile load before the wait. With a list nothing can, since the previous kernel may be writing that list.
  open_split(blockIdx.y);
  bool is_found = !a.slots, is_loaded = is_found && unsigned(position - (base + own_row)) > kMostDrafts;
  if (is_found) find_first_key();
  if (is_loaded) load_first_tile();
  if (const int page = threadIdx.x * kAddressesInLine; a.slots && a.pages.addresses && page < a.pages.count)
    prefetch_to_l1(a.pages.addresses + page);
  const int loaded_query = threadIdx.x / kQuerySharing, queries = min(group - first_query, kQueries);
  const size_t first_row = size_t(sequence) * a.heads + kv_head * group + first_query;
  const char* const query =
      static_cast<const char*>(a.queries) + (first_row + min(loaded_query, queries - 1)) * kKeySize * 2;
  await_previous();
  if (count) tiles.queries.template load_row<kQuerySharing>(loaded_query, query, loaded_query < queries);

  for (int split = blockIdx.y; split < used; is_found = is_loaded = false, open_split(split += gridDim.y)) {
    if (!is_found) find_first_key();
    if (!is_loaded) load_first_tile();
    commit_copies(), commit_copies();  // The second group is empty, so that the tile's copies are the earlier ones.
    WarpSums<kType, kColumns> sums;
    for (; base < end_key; base += kKeys) {
      const unsigned loaded_code = code;
      find_key(base + kKeys, later_slot);
      float biases[4] = {};
      if (kKeySize == kBiasedSize && a.biases) {
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const int own = min(int(lane() / 4 + i / 2 * 8), queries - 1);
          const int at = base + threadIdx.x / 32 * 8 + lane() % 4 * 2 + i % 2;
          biases[i] = kLog2E * a.bias_of(first_row + own, position - at);
        }
      }
      await_tile<kInt8>([&] { widen(tiles.keys(), loaded_code); });
      float scores[4];
      tiles.template score<kType>(scores, first_key - base, end_key - base, a.scale * kLog2E, biases);
      __syncthreads();
      if (!Own::kIsLatent) load(tiles.keys(), base + kKeys, 0), commit_copies();
      tiles.template weigh<kType>(scores, sums);
      await_tile<kInt8 && !Own::kIsLatent>([&] { widen(tiles.values(), loaded_code); });
      tiles.template add_values<kType>(sums, offset);
      __syncthreads();
      load(tiles.values(), base + kKeys, to_values), commit_copies();
      if (Own::kIsLatent) commit_copies();
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int own = lane() / 4 + 8 * half;
      sums.write(a, half, own < queries, first_row + own, splits.number(split), offset);
    }
  }
}

template <int kKeySize, int kValueSize, int kWarps, bool kLatent = false>
bool launch_if_sized(const Attention& a, Queue queue) {
  if (a.key_size != kKeySize || a.value_size != kValueSize || (kLatent && a.pages.planes != a.kv_heads)) return false;
  const dim3 grid((a.group() + kQueries - 1) / kQueries, blocks_for_splits(a), a.sequences * a.kv_heads);
  const Launch launch{grid, 32 * kWarps, queue, sizeof(Tiles<kKeySize, kValueSize, kWarps, kLatent>)};
  with_format(a.dtype, a.pages.block, [&](auto dtype, auto int8) {
    launch(attend_token<dtype(), int8(), kKeySize, kValueSize, kWarps, kLatent>, a);
  });
  return true;
}

}  // namespace

bool launch_token_attention(const Attention& a, Queue queue) {
  return a.tokens == 1 && (launch_if_sized<128, 128, 8>(a, queue) || launch_if_sized<256, 256, 8>(a, queue) ||
                           launch_if_sized<512, 512, 8, true>(a, queue) || launch_if_sized<512, 512, 4>(a, queue) ||
                           launch_if_sized<192, 128, 8>(a, queue) || launch_if_sized<320, 256, 8, true>(a, queue) ||
                           launch_if_sized<576, 512, 8, true>(a, queue));
}

}  // namespace jmo
