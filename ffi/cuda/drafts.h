// Speculative decoding for kernels with a recurrent state, which cannot be rewound. Such a kernel stores the state
// after a sequence's first entry in the step, and keeps the inputs of the drafts after it in `pending`. The next step
// first replays the drafts that were accepted. See ops/drafts.py.
#pragma once

#include <cstddef>
#include <cstdint>

#include "base/error.h"
#include "base/portable.h"

namespace jmo {

constexpr int kMostDrafts = 7;

// One entry of a step's batch: a sequence's next token, or one of its drafts.
struct StepEntry {
  int32_t offset;     // how many entries of its sequence come before it
  int32_t following;  // how many drafts come after a first entry
  int32_t accepted;   // of the drafts of its sequence's last step
};

struct Drafts {
  const StepEntry* entries = nullptr;  // or null, if there never are drafts
  // [rows, most, columns], laid out as each kernel likes. A block reads and writes only its own part.
  float* pending = nullptr;
  int most = 0, columns = 0;

  JMO_SHARED StepEntry entry(int index) const { return entries ? entries[index] : StepEntry{}; }
  JMO_SHARED float* kept(int row, int draft) const { return pending + (size_t(row) * most + draft) * columns; }
};

inline void check_drafts(const Drafts& drafts, int columns) {
  if (drafts.entries && (drafts.most > kMostDrafts || drafts.columns < columns))
    throw Error("a kernel keeps up to ", kMostDrafts, " drafts, in at least ", columns, " columns");
}

}  // namespace jmo
