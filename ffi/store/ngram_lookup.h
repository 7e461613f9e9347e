// How a decode step reaches an n-gram table without Python.
#pragma once

#include "store/memory.h"
#include "store/ngram_table.h"
#include "workers/workers.h"

namespace jmo {

// The start of the pinned memory in which a kernel and a worker meet. The ids and then the rows follow it.
struct alignas(128) NgramMailbox {
  uint64_t request;  // The kernel counts it up once the rest is written.
  uint64_t reply;    // The worker sets it to `request` once the rows, or else `failed`, are written.
  int count;
  DType dtype;
  bool failed;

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
  void run() override;
  void reply(bool failed) override;

 private:
  NgramMailbox& mailbox() const { return *reinterpret_cast<NgramMailbox*>(pages_.get()); }

  const size_t bytes_;
  const Memory pages_, pin_;
};

struct NgramRows {
  const NgramLookup& lookup;
  int count;  // at most kExactTokens
  DType dtype;
  const int32_t* ngrams;  // [count, order]
  void* rows;             // [count, width]

  size_t bytes() const { return size_t(count) * lookup.table.width() * size_of(dtype); }
};

}  // namespace jmo
