// How a decode step reaches an n-gram table without Python.
#pragma once

#include "store/memory.h"
#include "store/ngram_table.h"

namespace jmo {

// On a GPU, a kernel copies the ids to pinned memory, the driver calls `answer` on a thread of its own, and a second
// kernel fetches the rows. The steps of a runtime run one after another, so one such memory serves them all.
class NgramLookup {
 public:
  NgramLookup(NgramTable table, Backend& backend);
  ~NgramLookup();

  const NgramTable table;

  bool is_pinned() const { return pin_ != nullptr; }
  void* ids_for_device() const { return pin_.get(); }
  const void* rows_for_device() const { return pin_.get() + rows_offset_; }

  // The argument of `answer`. It is a number and no pointer, since a step may still be queued when this is gone.
  void* request(int count, DType dtype) const;
  // It calls nothing of CUDA's and cannot throw: if it fails, the rows are NaN.
  static void answer(void* request) noexcept;

 private:
  const size_t rows_offset_, bytes_;
  const Memory pages_, pin_;
  uint32_t id_;
};

struct NgramRows {
  const NgramLookup& lookup;
  int count;  // at most kExactTokens
  DType dtype;
  const int32_t* ngrams;  // [count, order]
  void* rows;             // [count, width]

  void run_on_cpu() const { lookup.table.look_up(ngrams, count, dtype, rows); }
};

}  // namespace jmo
