// A router's choice of experts. One warp takes a row of logits, and a lane holds every 32nd column in registers. The
// warp finds the top k by taking the highest key k times, and lane i keeps the choice of rank i.
#pragma once

#include "base/arithmetic.h"
#include "cuda/dense.h"
#include "cuda/warp.cuh"

namespace jmo {

// Maps a float to an unsigned key with the same order. No key is zero, which marks a column that is taken or absent.
__device__ __forceinline__ uint32_t to_key(float score) {
  const uint32_t bits = to_bits(score);
  return max(bits >> 31 ? ~bits : bits | 0x80000000, 1u);
}

__device__ __forceinline__ float from_key(uint32_t key) { return from_bits(key >> 31 ? key & 0x7fffffff : ~key); }

__device__ __forceinline__ int column_of(int index) { return index * 32 + lane(); }

struct Best {
  uint32_t key, column;
};

// Removes the warp's highest key. Ties go to the lower column.
template <int kPerLane>
__device__ __forceinline__ Best take_best(uint32_t (&key)[kPerLane]) {
  Best own{};
#pragma unroll
  for (int i = 0; i < kPerLane; ++i) {
    if (key[i] > own.key) own = {key[i], uint32_t(column_of(i))};
  }
  const uint32_t winner = __reduce_max_sync(~0u, own.key);
  const uint32_t column = __reduce_min_sync(~0u, own.key == winner ? own.column : ~0u);
#pragma unroll
  for (int i = 0; i < kPerLane; ++i) {
    if (column_of(i) == column) key[i] = 0;
  }
  return {winner, column};
}

// Group-limited routing: keeps the keys of the `top_groups` best groups, and removes the rest. A group's score is the
// sum of its `group_best` highest scores.
template <int kPerLane>
__device__ __forceinline__ void drop_groups(const TopK& top, uint32_t (&key)[kPerLane]) {
  const int size = top.columns / top.groups;
  uint32_t group_key[1] = {}, kept = 0;
  for (int group = 0; group < top.groups; ++group) {
    uint32_t own[kPerLane];
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) own[i] = unsigned(column_of(i) - group * size) < size ? key[i] : 0;
    float sum = from_key(take_best(own).key);
    for (int rank = 1; rank < min(top.group_best, size); ++rank) sum += from_key(take_best(own).key);
    if (lane() == group) group_key[0] = to_key(sum);
  }
  for (int rank = 0; rank < top.top_groups; ++rank) kept |= 1u << take_best(group_key).column;
#pragma unroll
  for (int i = 0; i < kPerLane; ++i) {
    if (key[i] && !(kept >> column_of(i) / size & 1)) key[i] = 0;
  }
}

// A lane's id and its weight, if the lane is among the first k.
struct Chosen {
  int32_t id;
  float weight;

  __device__ __forceinline__ void write(const TopK& top, size_t row) const {
    if (lane() >= top.k) return;
    top.ids[row * top.k + lane()] = id;
    const bool scaled = top.expert_scales && unsigned(id) < top.columns;
    top.weights[row * top.k + lane()] = scaled ? weight * top.expert_scales[id] : weight;
  }
};

// Without kScoresAll it ranks the raw logits, and takes a softmax of the chosen ones alone.
template <int kPerLane, bool kScoresAll>
__device__ __forceinline__ Chosen choose(const TopK& top, size_t row) {
  const int lane = jmo::lane(), k = top.k;
  const float* logits = top.logits + row * top.stride;
  const int32_t given = top.choices && lane < k ? top.choices[row * top.choices_stride + lane] : TopK::kOwnChoice;
  float value[kPerLane], peak = -INFINITY, total = 0;
#pragma unroll
  for (int i = 0; i < kPerLane; ++i) value[i] = column_of(i) < top.columns ? logits[column_of(i)] : -INFINITY;
  if (kScoresAll && top.scoring == TopK::kSoftmax) {
    for (const float logit : value) peak = fmaxf(peak, logit);
    peak = warp_max(peak);
    for (const float logit : value) total += expf(logit - peak);
    total = warp_sum(total);
  }
  const auto score = [&](float logit) {
    if (top.scoring == TopK::kRootOfSoftplus) return sqrtf(logit > 20 ? logit : log1pf(expf(logit)));
    return top.scoring == TopK::kSoftmax ? expf(logit - peak) / total : 1 / (1 + expf(-logit));
  };
  uint32_t key[kPerLane];
#pragma unroll
  for (int i = 0; i < kPerLane; ++i) {
    const bool real = column_of(i) < top.columns;
    if (kScoresAll) value[i] = score(value[i]) + (top.choice_bias && real ? top.choice_bias[column_of(i)] : 0);
    key[i] = real ? to_key(value[i]) : 0;
  }
  if (kScoresAll && top.top_groups < top.groups) drop_groups(top, key);

  Best mine{};
  for (int rank = 0; rank < k; ++rank) {
    const Best best = take_best(key);
    if (lane == rank) mine = best;
  }
  if (kScoresAll && top.looked_up && lane < k) mine.column = top.looked_up[row * k + lane];
  const float highest = from_key(__shfl_sync(~0u, mine.key, 0));
  const float weight = lane >= k ? 0 : kScoresAll ? score(logits[mine.column]) : expf(from_key(mine.key) - highest);
  const float sum = warp_sum(weight) + 1e-20f;
  return {given == TopK::kOwnChoice ? int32_t(mine.column) : given,
          (top.renormalize ? weight / sum : weight) * top.scale};
}

// `choose` as a type, so that a kernel can be a template over it.
template <int kPerLane, bool kScoresAll>
struct Router {
  __device__ __forceinline__ Chosen operator()(const TopK& top, size_t row) const {
    return choose<kPerLane, kScoresAll>(top, row);
  }
};

// Calls `body` with the Router that fits.
template <class Body>
void with_router(const TopK& top, Body body) {
  if (top.columns > 1024 || top.k > 32 || top.k > top.columns || top.groups > 32) {
    throw Error("cannot choose ", top.k, " of ", top.columns, " in ", top.groups, " groups in one warp");
  }
  const auto of_size = [&](auto size) {
    constexpr int kPerLane = decltype(size)::value;
    top.scoring == TopK::kSoftmaxOfChosen ? body(Router<kPerLane, false>{}) : body(Router<kPerLane, true>{});
  };
  if (top.columns <= 64) return of_size(std::integral_constant<int, 2>{});
  if (top.columns <= 256) return of_size(std::integral_constant<int, 8>{});
  if (top.columns <= 512) return of_size(std::integral_constant<int, 16>{});
  of_size(std::integral_constant<int, 32>{});
}

}  // namespace jmo
