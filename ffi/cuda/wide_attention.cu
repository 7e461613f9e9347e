// Attention for prompts, with heads of 256 or with latents of 512 columns.
//
// A warp keeps 16 queries and 256 columns of their sums in registers, so shared memory holds only two stages of keys
// and values: one loads while the other is used. Latents are twice as wide, so two warps share those queries. Each
// takes half of the columns, and they add their halves of each score through shared memory.
#include "cuda/online_softmax.cuh"
#include "cuda/warpgroup.cuh"

namespace jmo {
namespace {

constexpr int kThreads = 256, kKeys = 32, kWarpColumns = 256;
constexpr int kPanelChunks = kKeys * 8, kWarpPanels = kWarpColumns / 64;
// A peak is raised only for a score that passes it by this many powers of two, so the sums are seldom scaled.
constexpr float kPeakSlack = 8;

// Panels (see warpgroup.cuh) of kKeys rows, side by side.
struct Panels {
  uint4* chunks;

  __device__ __forceinline__ Panels from(int panel) const { return {chunks + panel * kPanelChunks}; }
  __device__ __forceinline__ uint4* at(unsigned row, unsigned index) const {
    return chunks + index / 8 * kPanelChunks + row * 8 + (index % 8 ^ row % 8);
  }
};

template <bool kIsLatent>
struct Layout {
  static constexpr int kKeySize = kIsLatent ? 576 : 256, kKeyPanels = kKeySize / 64, kPlanes = kIsLatent ? 1 : 2;
  static constexpr int kQueries = kIsLatent ? 64 : 128, kSteps = kKeySize / 16 / (kIsLatent ? 2 : 1);

  uint4 stages[2][kPlanes * kKeyPanels * kPanelChunks];
  float4 halves[kIsLatent ? kKeys / 8 : 1][kThreads];  // of the scores

  // The first of the 16 columns that a warp multiplies in this step. A latent's last panel is its rotated key.
  __device__ __forceinline__ static unsigned column(unsigned half, int step) {
    return step < 16 ? half * kWarpColumns + 16 * step : 2 * kWarpColumns + 32 * half + 16 * (step - 16);
  }
};

template <int kBytes>
__device__ __forceinline__ void copy_few_async(void* to, const void* from, bool real) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;"
               :
               : "r"(uint32_t(__cvta_generic_to_shared(to))), "l"(from), "n"(kBytes), "r"(real ? kBytes : 0)
               : "memory");
}

// A thread copies one chunk of each panel. Of int8 pages, that chunk first holds eight codes and a pair of scales.
template <bool kIsLatent>
__device__ __forceinline__ void load_stage(const Attention& a, Panels stage, const char* page, int kv_head,
                                           int first_row, bool real) {
  using Own = Layout<kIsLatent>;
  const int row = first_row + threadIdx.x / 8, index = threadIdx.x % 8;
#pragma unroll
  for (int part = 0; part < Own::kPlanes; ++part) {
    const char* const plane = page + a.pages.offset_of(part ? a.plane_of_values(kv_head) : kv_head, 0);
    uint4* const to = stage.from(part * Own::kKeyPanels).at(threadIdx.x / 8, index);
    if (a.pages.block) {
#pragma unroll
      for (int panel = 0; panel < Own::kKeyPanels; ++panel) {
        uint4* const chunk = to + panel * kPanelChunks;
        copy_few_async<8>(chunk, plane + row * Own::kKeySize + 8 * index + 64 * panel, real);
        copy_few_async<4>(&chunk->z, plane + kPageTokens * Own::kKeySize + (row * Own::kKeyPanels + panel & ~1) * 2,
                          real);
      }
    } else {
#pragma unroll
      for (int panel = 0; panel < Own::kKeyPanels; ++panel)
        copy_async(to + panel * kPanelChunks, plane + row * Own::kKeySize * 2 + 16 * index + 128 * panel, real);
    }
  }
}

template <DType kType, bool kIsLatent>
__device__ __forceinline__ void widen_stage(Panels stage) {
  using Own = Layout<kIsLatent>;
  static_assert(kPageBlock == 64 && kKeys % 2 == 0 && (kIsLatent || Own::kKeyPanels % 2 == 0));
#pragma unroll 3
  for (int panel = 0; panel < Own::kPlanes * Own::kKeyPanels; ++panel) {
    uint4* const chunk = stage.from(panel).at(threadIdx.x / 8, threadIdx.x % 8);
    const uint4 loaded = *chunk;
    *chunk = widen_codes<kType>(loaded.x, loaded.y, loaded.z, threadIdx.x / 8 * Own::kKeyPanels + panel);
  }
}

template <DType kType>
__device__ __forceinline__ float sum_of_pair(uint32_t pair) {
  if constexpr (kType == DType::kBFloat16) return from_bits(pair << 16) + from_bits(pair & 0xffff0000);
  return from_float16(uint16_t(pair)) + from_float16(uint16_t(pair >> 16));
}

template <DType kType, bool kIsLatent, bool kWarpgroups>
struct WarpQueries : WarpSums<kType, kWarpColumns> {
  using Own = Layout<kIsLatent>;

  uint4 queries[Own::kSteps];
  float score[kKeys / 8][4];

  // These are the rows of the thread's two queries.
  __device__ __forceinline__ void load(const uint32_t* upper, const uint32_t* lower, int half) {
#pragma unroll
    for (int step = 0; step < Own::kSteps; ++step) {
      const unsigned at = Own::column(half, step) / 2 + lane() % 4;
      queries[step] = {upper[at], lower[at], upper[at + 4], lower[at + 4]};
    }
  }

  __device__ __forceinline__ void multiply_keys(Panels keys, int half) {
#pragma unroll
    for (int i = 0; i < kKeys / 2; ++i) score[i / 4][i % 4] = 0;
    const Panels own = keys.from(half * kWarpPanels), rotated = keys.from(2 * kWarpPanels);
    if constexpr (kWarpgroups) {
      const uint64_t of_own = describe_panel(own.chunks), of_rotated = describe_panel(rotated.at(0, 4 * half));
      run_products(score, [&] {
#pragma unroll
        for (int step = 0; step < Own::kSteps; ++step)
          start_dots<kType>(score, queries[step],
                            (step < 16 ? of_own + step / 4 * kPanelChunks : of_rotated) + step % 4 * 2);
      });
    } else {
#pragma unroll
      for (int step = 0; step < Own::kSteps; ++step) {
#pragma unroll
        for (int n = 0; n < kKeys / 16; ++n) {
          const unsigned row = n * 16 + lane() % 8 + lane() / 16 * 8, index = 2 * (step % 16) + lane() / 8 % 2;
          const uint4 key = load_matrices(step < 16 ? own.at(row, index) : rotated.at(row, 4 * half + index));
          const uint4 q = queries[step];
          mma<kType>(score[2 * n], q.x, q.y, q.z, q.w, key.x, key.y);
          mma<kType>(score[2 * n + 1], q.x, q.y, q.z, q.w, key.z, key.w);
        }
      }
    }
  }

  // Both warps get the same bits, and so keep the same peaks.
  __device__ __forceinline__ void add_other_half(Own& shared) {
#pragma unroll
    for (int n = 0; n < kKeys / 8; ++n)
      shared.halves[n][threadIdx.x] = {score[n][0], score[n][1], score[n][2], score[n][3]};
    __syncthreads();
#pragma unroll
    for (int n = 0; n < kKeys / 8; ++n) {
      const float4 other = shared.halves[n][threadIdx.x ^ kThreads / 2];
      score[n][0] += other.x, score[n][1] += other.y, score[n][2] += other.z, score[n][3] += other.w;
    }
  }

  // One of the thread's queries sees the stage's keys from `first` to `last`.
  __device__ __forceinline__ void hide_others(int query, int first, int last) {
#pragma unroll
    for (int i = 0; i < kKeys / 4; ++i) {
      const int key = i / 2 * 8 + lane() % 4 * 2 + i % 2;
      if (key < first || key > last) score[i / 2][2 * query + i % 2] = -INFINITY;
    }
  }

  // Turns the scores into weights.
  __device__ __forceinline__ void weigh(float scale) {
    float next[2];
#pragma unroll
    for (int query = 0; query < 2; ++query) {
      float most = -INFINITY;
#pragma unroll
      for (int n = 0; n < kKeys / 8; ++n) most = fmaxf(most, fmaxf(score[n][2 * query], score[n][2 * query + 1]));
      most = fmaxf(most, __shfl_xor_sync(~0u, most, 1));
      most = fmaxf(most, __shfl_xor_sync(~0u, most, 2)) * scale;
      next[query] = most > this->peak[query] + kPeakSlack ? most : this->peak[query];
    }
    // If a query's peak stays, its sums are multiplied by exactly one. So its bits do not depend on the warp's other
    // queries.
    if (__any_sync(~0u, next[0] != this->peak[0] || next[1] != this->peak[1]))
      this->raise_peak(0, next[0]), this->raise_peak(1, next[1]);
#pragma unroll
    for (int i = 0; i < kKeys / 2; ++i) {
      float& value = score[i / 4][i % 4];
      asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(value) : "f"(fmaf(value, scale, -next[i % 4 / 2])));
    }
  }

  // The totals are of the rounded weights, so a key that has nearly all the weight loses nothing to that rounding.
  __device__ __forceinline__ void add_to_totals(const uint4 (&weights)[kKeys / 16]) {
#pragma unroll
    for (int k = 0; k < kKeys / 16; ++k) {
      this->total[0] += sum_of_pair<kType>(weights[k].x) + sum_of_pair<kType>(weights[k].z);
      this->total[1] += sum_of_pair<kType>(weights[k].y) + sum_of_pair<kType>(weights[k].w);
    }
  }

  __device__ __forceinline__ void multiply_values(Panels values) {
    uint4 weights[kKeys / 16];
#pragma unroll
    for (int k = 0; k < kKeys / 16; ++k) weights[k] = as_operand<kType>(score[2 * k], score[2 * k + 1]);
    if constexpr (kWarpgroups) {
      const uint64_t first = describe_panel(values.chunks);
      pin(weights[0]), pin(weights[1]);
      run_products(this->sum, [&] {
#pragma unroll
        for (int i = 0; i < kKeys / 16 * kWarpPanels; ++i) {
          const int k = i / kWarpPanels, panel = i % kWarpPanels;
          start_panel_product<kType, true>(this->sum + 8 * panel, weights[k],
                                           first + panel * kPanelChunks + 16 * k * 8);
        }
      });
    } else {
#pragma unroll
      for (int k = 0; k < kKeys / 16; ++k) this->add(weights[k], values, 16 * k);
    }
    add_to_totals(weights);
  }
};

template <DType kType, bool kIsLatent, bool kWarpgroups>
__device__ __forceinline__ void attend_split(const Attention& a, Layout<kIsLatent>& shared) {
  using Own = Layout<kIsLatent>;
  const int sequence = blockIdx.y, kv_head = blockIdx.z % a.kv_heads, split = blockIdx.z / a.kv_heads;
  const int start = a.starts[sequence], count = a.counts[sequence], group = a.group();
  const Splits splits(a, start, count);
  if (split && split >= splits.used) return;

  const int first_query = blockIdx.x * Own::kQueries, real = min(count * group - first_query, Own::kQueries);
  const int half = kIsLatent ? __shfl_sync(~0u, threadIdx.x / (kThreads / 2), 0) : 0;
  const int mine = first_query + threadIdx.x / 32 * 16 % Own::kQueries + lane() / 4;
  const int first_position = start + first_query / group, last_position = start + (first_query + real - 1) / group;
  const int split_start = (splits.first_page + split * splits.pages_each) * kPageTokens;
  const int first_key = max(split_start, a.first_visible(first_position));
  const int end_key = real <= 0 ? 0 : min(split_start + splits.pages_each * kPageTokens, last_position + 1);
  // Every query of the block sees the keys between these.
  const int first_common = a.first_visible(last_position), last_common = real < Own::kQueries ? -1 : first_position;
  int base = first_key / kKeys * kKeys;

  uint64_t address;  // The lanes hold the addresses of 32 consecutive pages, so the loop seldom loads one.
  const auto find_pages = [&](unsigned at) {
    const int first = (at / kPageTokens / 32 * 32 + lane()) * kPageTokens;
    const bool seen = first + kPageTokens > first_key && first < end_key;
    address = seen ? reinterpret_cast<uint64_t>(a.pages.page(a.page_of(sequence, first))) : 0;
  };
  const auto stage_of = [&](unsigned at) { return Panels{shared.stages[at / kKeys % 2]}; };
  // Rows that no query sees become zeros. They may hold NaN, and zero times NaN is NaN.
  const auto load = [&](unsigned at) {
    const auto* const page = reinterpret_cast<const char*>(__shfl_sync(~0u, address, at / kPageTokens % 32));
    const int key = at + threadIdx.x / 8;
    load_stage<kIsLatent>(a, stage_of(at), page, kv_head, at % kPageTokens, key >= first_key && key < end_key);
    if ((at + kKeys) % (32 * kPageTokens) == 0) find_pages(at + kKeys);
  };
  if (base < end_key) find_pages(base);
  await_previous();

  WarpQueries<kType, kIsLatent, kWarpgroups> warp;
  if (base < end_key) {
    load(base);
    const auto row_of = [&](int query) {
      const size_t row = a.row_of(sequence, kv_head, min(query, first_query + real - 1));
      return static_cast<const uint32_t*>(a.queries) + row * (Own::kKeySize / 2);
    };
    warp.load(row_of(mine), row_of(mine + 8), half);
#pragma unroll 1
    for (; base < end_key; base += kKeys) {
      const Panels stage = stage_of(base);
      asm volatile("cp.async.wait_all;" ::: "memory");
      if (a.pages.block) widen_stage<kType, kIsLatent>(stage);
      if constexpr (kWarpgroups) publish_panels();
      __syncthreads();  // It also frees the other stage, and the halves.
      if (base + kKeys < end_key) load(base + kKeys);
      warp.multiply_keys(stage, half);
      if constexpr (kIsLatent) warp.add_other_half(shared);
      if (base < first_common || base + kKeys - 1 > last_common) {
#pragma unroll
        for (int own = 0; own < 2; ++own) {
          const int query = mine + 8 * own, position = start + query / group;
          warp.hide_others(own, a.first_visible(position) - base, query < first_query + real ? position - base : -1);
        }
      }
      warp.weigh(a.scale * kLog2E);
      warp.multiply_values(stage.from(kIsLatent ? half * kWarpPanels : Own::kKeyPanels));
    }
  }
#pragma unroll
  for (int own = 0; own < 2; ++own) {
    const int query = mine + 8 * own;
    warp.write(a, own, query < a.tokens * group, a.row_of(sequence, kv_head, query), splits.number(split),
               half * kWarpColumns);
  }
}

// blockIdx.x picks Layout::kQueries queries, blockIdx.y the sequence, and blockIdx.z the KV head and the split. Only
// the page table and the pages' addresses are read before the wait.
template <DType kType, bool kIsLatent>
__global__ void __launch_bounds__(kThreads, 1) attend_wide(const __grid_constant__ Attention a) {
  extern __shared__ __align__(1024) uint4 aligned[];
  auto& shared = *reinterpret_cast<Layout<kIsLatent>*>(aligned);
  release_next();
  if constexpr (kHasWarpgroups) {
    if (a.warpgroups) return attend_split<kType, kIsLatent, kHasWarpgroups>(a, shared);
  }
  attend_split<kType, kIsLatent, false>(a, shared);
}

template <bool kIsLatent>
bool launch_if_sized(const Attention& a, Queue queue) {
  using Own = Layout<kIsLatent>;
  if (a.key_size != Own::kKeySize || a.value_size != (kIsLatent ? 2 : 1) * kWarpColumns ||
      a.pages.planes != Own::kPlanes * a.kv_heads) {
    return false;
  }
  // Blocks that run together read the same keys.
  const dim3 grid((a.tokens * a.group() - 1) / Own::kQueries + 1, a.sequences, a.kv_heads * a.splits);
  const Launch launch{grid, kThreads, queue, sizeof(Own)};
  with_format(a.dtype, a.pages.block, [&](auto dtype, auto) { launch(attend_wide<dtype(), kIsLatent>, a); });
  return true;
}

}  // namespace

bool launch_wide_attention(const Attention& a, Queue queue) {
  return launch_if_sized<false>(a, queue) || launch_if_sized<true>(a, queue);
}

}  // namespace jmo
