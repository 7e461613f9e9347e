// A LoRA adapter's term in a dense layer: y += x down^T up^T, in float32.
#pragma once

#include "cuda/device.h"
#include "workers/dense.h"

namespace jmo {

// Both products run in one kernel. Its first blocks multiply x by `down` and write `inner`. The other blocks spin until
// `inner` is written, and multiply it by `up`. This relies on a grid's blocks starting in order, so that those which
// wait never keep the first ones from running.
struct LowRank {
  static constexpr int kRankStep = 16, kRanksPerBlock = 2;

  int rank = 0;                 // a multiple of kRankStep; zero for no adapter
  const float* down = nullptr;  // [rank, columns]
  const float* up = nullptr;    // [rows, rank]
  float* inner = nullptr;       // [tokens, rank], blank: see Role in native/chain.py

  JMO_SHARED int down_blocks() const { return rank / kRanksPerBlock; }  // for each token
};

// Adds the term to the result of `linear`, in a kernel after that layer's.
void launch_low_rank(const Linear& linear, const LowRank& adapter, Queue queue);

}  // namespace jmo
