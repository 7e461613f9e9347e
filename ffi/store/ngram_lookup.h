// How a decode step reaches an n-gram table without Python.
#pragma once

#include "store/memory.h"
#include "store/ngram_table.h"
#include "workers/workers.h"

namespace jmo {

// The start of the pinned memory in which a kernel and a worker meet. The ids and then the rows follow it.
struct alignas(128) NgramMailbox {
  uint64_t request;  // The kernel counts it up once the rest is written.
  uint64_t reply;    // The worker sets it to `request` once the rows are written. If it has failed, they are NaN.
  int count;
  DType dtype;

  JMO_SHARED int32_t* ids() { return reinterpret_cast<int32_t*>(this + 1); }
  JMO_SHARED char* rows(int order) { return reinterpret_cast<char*>(ids() + kExactTokens * order); }
};

// The steps of a runtime run one after another, so one mailbox serves them all.
class NgramLookup final : public Errand {
 public:
  NgramLookup(NgramTable table, Backend& backend);

  const NgramTable table;

  // Null without a GPU, or if the system refused to pin it.
  NgramMailbox* mailbox_for_device() const { return reinterpret_cast<NgramMailbox*>(pin_.get()); }

  bool is_asked() const override;
  void run() noexcept override;

 private:
  NgramMailbox& mailbox() const { return *reinterpret_cast<NgramMailbox*>(pages_.get()); }

  const size_t rows_bytes_, bytes_;
  const Memory pages_, pin_;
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
