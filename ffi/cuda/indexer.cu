// The indexer of sparse attention, in three kernels that each wait for the one before:
//  - cache_keys stores and pools the keys, and applies the norm and RoPE to the queries;
//  - score_groups, or in a prompt score_segments, scores each token's earlier groups;
//  - list_slots finds the best groups, and lists their tokens' slots.
// Each reads only as far as the sequence has got, whatever the size of its page table.
#include "cuda/attention.h"
#include "cuda/mma.cuh"
#include "cuda/warp.cuh"

namespace jmo {
namespace {

constexpr int kMostSize = 256, kScoringWarps = 8, kGroupsOfWarp = 16, kBlocksThatFillAnH100 = 512, kManyHeads = 32;
constexpr int kChoosingThreads = 1024, kDigitBits = 11, kBins = 1 << kDigitBits;

// The token of a block.
struct Token {
  const Indexer& a;
  const int row;  // among all the sequences' tokens
  const int sequence = row / a.tokens, index = row % a.tokens;
  const int position = a.starts[sequence] + index;
  const bool is_real = index < a.counts[sequence];
  const int whole_groups = (position + 1) / a.group;

  // False if the token has no more than top_groups whole groups. It then attends to all, and needs no scores.
  __device__ __forceinline__ bool must_choose() const { return is_real && whole_groups > a.top_groups; }

  __device__ __forceinline__ int page_of(int at) const { return a.table[sequence * a.table_pages + at / kPageTokens]; }
  __device__ __forceinline__ int slot_of(int at) const { return page_of(at) * kPageTokens + at % kPageTokens; }
  __device__ __forceinline__ char* key_at(int at) const {
    return a.keys.page(page_of(at)) + a.keys.offset_of(0, at % kPageTokens);
  }
  __device__ __forceinline__ char* pooled_key(int group) const {
    const int last = (group + 1) * a.group - 1;
    return a.pooled.page(page_of(last)) + a.pooled.offset_of(0, last % kPageTokens / a.group);
  }
};

__device__ __forceinline__ float rounded(DType dtype, float value) {
  return dtype == DType::kFloat16 ? from_float16(to_float16(value)) : from_bits(uint32_t(to_bfloat16(value)) << 16);
}

// blockIdx.x picks a token, and blockIdx.y one of its queries or, last, its key. A thread has one column. The block for
// the key of a group's last token also stores the group's mean key, with its norm and RoPE.
__global__ void __launch_bounds__(kMostSize) cache_keys(const __grid_constant__ Indexer a) {
  __shared__ float head[kMostSize];
  release_next();
  const Token token{a, int(blockIdx.x)};
  const bool is_key = blockIdx.y == a.heads;
  if (is_key ? !token.is_real : !token.must_choose()) return await_previous();
  const int column = threadIdx.x, turned_at = is_key ? token.position + 1 - a.group : token.position;
  const bool leads = column < a.pairs, rotated = column < 2 * a.pairs;
  const Norm& norm = is_key ? a.key_norm : a.query_norm;
  const float scale = read_as_float(a.dtype, norm.scale, column) + norm.offset;
  const size_t stride = (a.heads + 1) * a.size;
  const bool pools = is_key && (token.position + 1) % a.group == 0;
  char* const key = is_key ? token.key_at(token.position) : nullptr;
  char* const turned = pools ? token.pooled_key(token.whole_groups - 1)
                             : static_cast<char*>(a.queries) + (size_t(token.row) * a.heads + blockIdx.y) * a.size * 2;
  const int in_call = a.offsets ? a.offsets[token.row] : token.index;  // its sequence's tokens before this one
  float sum = 0;  // of the group's keys. Earlier calls wrote these.
  for (int back = a.group - 1; pools && back > in_call; --back)
    sum += read_as_float(a.dtype, token.key_at(token.position - back), column);
  float sine, cosine;
  // A pooled key gets the RoPE of its group's first token. In a step, that token has the same offset as the last.
  const int pair = leads ? column : column - a.pairs, turned_row = token.row - is_key * min(token.index, a.group - 1);
  sincosf(rotated ? float(turned_at + a.rope_offsets.at(turned_row, pair)) * a.frequencies[pair] : 0, &sine, &cosine);
  await_previous();

  const float* const projected = a.projected + token.row * stride + blockIdx.y * a.size + column;
  float x = *projected;
  if (is_key) {
    write_rounded(a.dtype, key, column, x);
    if (!pools) return;
    // This call's keys come from `projected`, since other blocks may still be writing them to the cache.
    for (int back = min(a.group - 1, in_call); back >= 0; --back) sum += rounded(a.dtype, *(projected - back * stride));
    x = sum / a.group;
  }
  x = x * rsqrtf(block_sum(x * x, column / 32, a.size / 32) / a.size + norm.epsilon) * scale;
  head[column] = x;
  __syncthreads();
  if (rotated) x = (x * cosine + (leads ? -head[column + a.pairs] : head[column - a.pairs]) * sine) * a.magnitude;
  write_rounded(a.dtype, turned, column, x);
}

// Maps a score to 31 bits with the same order. Without weights no score is negative, so all its bits fit. With weights,
// the lowest bit is dropped to make room for the sign.
__device__ __forceinline__ uint32_t rank_of(const Indexer& a, float score) {
  const uint32_t bits = to_bits(score);
  return a.weights ? (bits >> 31 ? ~bits : bits | 0x80000000) >> 1 : bits & 0x7fffffff;
}

__device__ __forceinline__ float weight_of(const Indexer& a, int row, int head) {
  return a.weights ? a.weights[size_t(row) * a.weights_stride + min(head, a.heads - 1)] : 1;
}

// A group's score is the sum over the heads of weight * relu(query . pooled key). blockIdx.x picks a token, and the
// warps of all blockIdx.y share its groups, 16 at a time. Those groups are the rows of an mma, and eight heads its
// columns. As in linear.cu, a thread loads eight consecutive columns of both operands.
template <DType kType>
__global__ void __launch_bounds__(32 * kScoringWarps) score_groups(const __grid_constant__ Indexer a, int first_row) {
  release_next();
  const Token token{a, first_row + int(blockIdx.x)};
  const bool has_groups = token.must_choose() && blockIdx.y * kScoringWarps * kGroupsOfWarp < token.whole_groups;
  if (!has_groups) {
    if (blockIdx.y == 0) await_previous();  // The others leave at once, to make room for later kernels.
    return;
  }
  const int chunks = a.size / 8, step = gridDim.y * kScoringWarps * kGroupsOfWarp;
  int first = (blockIdx.y * kScoringWarps + threadIdx.x / 32) * kGroupsOfWarp;
  const auto key_of = [&](int group) {
    return reinterpret_cast<const uint4*>(token.pooled_key(min(group, token.whole_groups - 1)));
  };
  const uint4 *next_upper = key_of(first + lane() / 4), *next_lower = key_of(first + lane() / 4 + 8);
  await_previous();
  if (const int chunk = 8 * threadIdx.x;
      chunk < a.heads * chunks)  // or each round over the heads would wait for its own loads
    prefetch_to_l1(static_cast<const uint4*>(a.queries) + token.row * a.heads * chunks + chunk);
  for (; first < token.whole_groups; first += step) {
    const int own = first + lane() / 4;
    const uint4 *const upper = next_upper, *const lower = next_lower;
    if (first + step < token.whole_groups) next_upper = key_of(own + step), next_lower = key_of(own + step + 8);
    float score[2] = {};
    for (int head = lane() / 4; head < round_up(a.heads, 8); head += 8) {
      const uint4* const query = static_cast<const uint4*>(a.queries) + (token.row * a.heads + head) * chunks;
      const int own_head = head / 8 * 8 + lane() % 4 * 2;
      const float weights[] = {weight_of(a, token.row, own_head), weight_of(a, token.row, own_head + 1)};
      float sum[4] = {};
#pragma unroll 4
      for (int start = 0; start < chunks; start += 4) {
        const int chunk = start + lane() % 4;
        const uint4 top = upper[chunk], bottom = lower[chunk], q = head < a.heads ? query[chunk] : uint4{};
        mma<kType>(sum, top.x, bottom.x, top.y, bottom.y, q.x, q.y);
        mma<kType>(sum, top.z, bottom.z, top.w, bottom.w, q.z, q.w);
      }
#pragma unroll
      for (int i = 0; i < 4; ++i) score[i / 2] = fmaf(weights[i % 2], sum[i] < 0 ? 0 : sum[i], score[i / 2]);
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      score[half] += __shfl_xor_sync(~0u, score[half], 1);
      score[half] += __shfl_xor_sync(~0u, score[half], 2);
      if (lane() % 4 == 0 && own + 8 * half < token.whole_groups)
        a.scores[size_t(blockIdx.x) * a.most_groups + own + 8 * half] = rank_of(a, score[half]);
    }
  }
}

// The same scores for a prompt. blockIdx.x picks a segment, the warps of all blockIdx.y share its groups, and
// blockIdx.z shares its tokens. A warp keeps 16 groups' keys in registers, and the mma's columns are eight tokens. Some
// scores are computed and never read: those of groups that end after their token, and those of a token that need not
// choose, whose query cache_keys did not write.
template <DType kType>
__global__ void __launch_bounds__(32 * kScoringWarps) score_segments(const __grid_constant__ Indexer a, int first_row) {
  release_next();
  const int first_token = blockIdx.x * kPageTokens, count = a.counts[(first_row + first_token) / kPageTokens];
  const Token last{a, first_row + first_token + max(count - 1, 0)};
  const int groups = last.must_choose() ? last.whole_groups : 0, chunks = a.size / 8;
  int first = (blockIdx.y * kScoringWarps + threadIdx.x / 32) * kGroupsOfWarp;
  if (blockIdx.y && first >= groups) return;
  await_previous();
  for (; first < groups; first += gridDim.y * kScoringWarps * kGroupsOfWarp) {
    const int own = first + lane() / 4;
    uint4 keys[2][kMostSize / 32] = {};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const auto* const key = reinterpret_cast<const uint4*>(last.pooled_key(min(own + 8 * half, groups - 1)));
#pragma unroll
      for (int i = 0; i < kMostSize / 32; ++i) {
        if (4 * i < chunks) keys[half][i] = key[4 * i + lane() % 4];
      }
    }
    for (int token = first_token + 8 * blockIdx.z; token < first_token + count; token += 8 * gridDim.z) {
      const uint4* query =
          static_cast<const uint4*>(a.queries) + size_t(first_row + token + lane() / 4) * a.heads * chunks + lane() % 4;
      float score[4] = {};
#pragma unroll 2
      for (int head = 0; head < a.heads; ++head, query += chunks) {
        uint4 q[kMostSize / 32];
#pragma unroll
        for (int i = 0; i < kMostSize / 32; ++i) q[i] = 4 * i < chunks ? query[4 * i] : uint4{};
        const int own_row = first_row + token + lane() % 4 * 2;
        const float weights[] = {weight_of(a, own_row, head), weight_of(a, own_row + 1, head)};
        float sum[4] = {};
#pragma unroll
        for (int i = 0; i < kMostSize / 32; ++i) {
          if (4 * i >= chunks) break;
          const uint4 top = keys[0][i], bottom = keys[1][i];
          mma<kType>(sum, top.x, bottom.x, top.y, bottom.y, q[i].x, q[i].y);
          mma<kType>(sum, top.z, bottom.z, top.w, bottom.w, q[i].z, q[i].w);
        }
#pragma unroll
        for (int i = 0; i < 4; ++i) score[i] = fmaf(weights[i % 2], sum[i] < 0 ? 0 : sum[i], score[i]);
      }
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if (const int group = own + i / 2 * 8; group < groups)
          a.scores[size_t(token + lane() % 4 * 2 + i % 2) * a.most_groups + group] = rank_of(a, score[i]);
      }
    }
  }
}

// An exclusive prefix sum over the block.
__device__ __forceinline__ int sum_before(int value) {
  __shared__ int of_warp[kChoosingThreads / 32];
  int sum = value;
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const int earlier = __shfl_up_sync(~0u, sum, distance);
    if (lane() >= distance) sum += earlier;
  }
  __syncthreads();
  if (lane() == 31) of_warp[threadIdx.x / 32] = sum;
  __syncthreads();
  return sum - value + __reduce_add_sync(~0u, lane() < threadIdx.x / 32 ? of_warp[lane()] : 0);
}

// The lowest score among the best, and how many groups with just that score are among them.
struct Threshold {
  uint32_t score;
  int ties;
};

// A radix select. From the highest digit down, it makes a histogram of the scores that match the digits found so far,
// and finds the bin in which the `wanted`-th best lies.
__device__ __forceinline__ Threshold find_threshold(const uint32_t* scores, int count, int wanted, int (&bins)[kBins]) {
  __shared__ Threshold found;
  Threshold known{0, wanted};
  for (int end = 31; end > 0; end -= kDigitBits) {
    const int shift = max(end - kDigitBits, 0), high = kBins - 1 - 2 * threadIdx.x;
    bins[high] = bins[high - 1] = 0;
    __syncthreads();
#pragma unroll 4
    for (int i = threadIdx.x; i < count; i += kChoosingThreads) {
      if (const uint32_t rest = scores[i] ^ known.score; rest >> end == 0) atomicAdd(&bins[rest >> shift], 1);
    }
    __syncthreads();
    int above = sum_before(bins[high] + bins[high - 1]);
    for (int digit = high; digit >= high - 1; above += bins[digit--]) {
      if (above < known.ties && known.ties <= above + bins[digit])
        found = {known.score | digit << shift, known.ties - above};
    }
    __syncthreads();
    known = found;
  }
  return known;
}

// Writes the numbers of the best groups to `best`, in rising order. Ties go to the earlier group. `best` first serves
// as the histogram.
__device__ __forceinline__ void list_best(const uint32_t* scores, int count, int wanted, int (&best)[kBins]) {
  const Threshold threshold = find_threshold(scores, count, wanted, best);
  const int each = (count + kChoosingThreads - 1) / kChoosingThreads;
  const int first = threadIdx.x * each, end = min(first + each, count);
  int higher = 0, equal = 0;
#pragma unroll 4
  for (int i = first; i < end; ++i) higher += scores[i] > threshold.score, equal += scores[i] == threshold.score;
  higher = sum_before(higher), equal = sum_before(equal);
  for (int i = first; i < end; ++i) {
    const bool ties = scores[i] == threshold.score;
    if (scores[i] > threshold.score || (ties && equal < threshold.ties)) best[higher + min(equal, threshold.ties)] = i;
    higher += scores[i] > threshold.score, equal += ties;
  }
  __syncthreads();
}

// A block takes one token. It lists the slots of the chosen groups' tokens and of the unfinished group's or, with
// `lists_groups`, the rows of the chosen groups in `pooled`.
__global__ void __launch_bounds__(kChoosingThreads) list_slots(const __grid_constant__ Indexer a, int first_row) {
  __shared__ int best[kBins];
  release_next();
  const Token token{a, first_row + int(blockIdx.x)};
  if (token.is_real && threadIdx.x * 32 * kPageTokens <= token.position)
    prefetch_to_l1(a.table + token.sequence * a.table_pages + threadIdx.x * 32);
  await_previous();
  if (!token.is_real) return;
  if (token.must_choose())
    list_best(a.scores + size_t(blockIdx.x) * a.most_groups, token.whole_groups, a.top_groups, best);
  if (a.lists_groups) {
    for (int i = threadIdx.x; i < min(token.whole_groups, a.top_groups); i += kChoosingThreads) {
      const int last = ((token.must_choose() ? best[i] : i) + 1) * a.group - 1;
      a.slots[token.row * a.most_slots() + i] = token.page_of(last) * a.pooled.rows + last % kPageTokens / a.group;
    }
    return;
  }
  const int in_best = token.must_choose() ? a.top_groups * a.group : 0;
  const int skipped = max(token.whole_groups - a.top_groups, 0) * a.group;
  for (int i = threadIdx.x; i <= token.position - skipped; i += kChoosingThreads) {
    const int position = i < in_best ? best[i / a.group] * a.group + i % a.group : i + skipped;
    a.slots[token.row * a.most_slots() + i] = token.slot_of(position);
  }
}

void check_sizes(const Indexer& a) {
  if (a.size % 32 || a.size > kMostSize || a.top_groups > kBins || size_of(a.dtype) != 2) {
    throw Error("the indexer's kernels choose no ", a.top_groups, " groups with keys of ", a.size, " columns");
  }
}

}  // namespace

void launch_indexer(const Indexer& a, Queue queue) {
  check_sizes(a);
  const dim3 grid(a.sequences * a.tokens, a.heads + 1);
  Launch{grid, dim3(a.size), queue}(cache_keys, a);
  // A group that spans two segments of a chunk may have been pooled before all its keys were stored. So the kernel runs
  // again, once they all are.
  if (a.tokens > 1 && kPageTokens % a.group) Launch{grid, dim3(a.size), queue.stream}(cache_keys, a);
  launch_best_groups(a, queue.overlapping());
}

void launch_best_groups(const Indexer& a, Queue queue) {
  check_sizes(a);
  constexpr int kGroupsOfBlock = kScoringWarps * kGroupsOfWarp;
  const int all_rows = a.sequences * a.tokens, most_blocks = (a.most_groups + kGroupsOfBlock - 1) / kGroupsOfBlock;
  for (int first = 0; first < all_rows; first += a.scored_at_once) {
    const int rows = std::min(a.scored_at_once, all_rows - first);
    const bool in_segments = a.tokens == kPageTokens && a.scored_at_once % kPageTokens == 0;
    const int scored = in_segments ? rows / kPageTokens : rows;
    // With many heads, a warp would take too long over a whole segment's tokens.
    const int parts = in_segments && a.heads >= kManyHeads ? kPageTokens / 8 : 1;
    const Launch scoring{
        dim3(scored, std::clamp(device_profile().scaled(kBlocksThatFillAnH100) / scored, 1, most_blocks), parts),
        32 * kScoringWarps, first ? queue.overlapping() : queue};
    with_format(a.dtype, 0, [&](auto dtype, auto) {
      scoring(in_segments ? score_segments<dtype()> : score_groups<dtype()>, a, first);
    });
    Launch{dim3(rows), kChoosingThreads, queue.overlapping()}(list_slots, a, first);
  }
}

}  // namespace jmo
