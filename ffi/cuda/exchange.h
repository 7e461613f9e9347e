// Pinned memory through which rows of x reach the CPU workers, and their results the GPU. Kernels write and read it in
// place, since a copy would queue behind the uploads.
#pragma once

#include <mutex>

#include "store/memory.h"

namespace jmo {

struct Exchange {
  Memory pages;
  size_t bytes;
  Memory pin;                        // after `pages`, so that it goes first
  std::shared_ptr<Event> last_read;  // by the GPU
};

// Keeps one Exchange from call to call, since pinning memory is slow.
class Exchanges {
 public:
  explicit Exchanges(Backend& backend) : backend_(backend) {}

  // Null if another call has it, or if the system refuses to pin it.
  std::shared_ptr<Exchange> take(size_t bytes) {
    std::lock_guard lock(mutex_);
    if (kept_ && (kept_.use_count() > 1 || (kept_->last_read && !kept_->last_read->done()))) return nullptr;
    if (!kept_ || kept_->bytes < bytes) {
      kept_ = std::make_shared<Exchange>(Exchange{map_pages(bytes), bytes});
      kept_->pin = backend_.pin(kept_->pages.get(), bytes);
    }
    return kept_->pin ? kept_ : nullptr;
  }

 private:
  Backend& backend_;
  std::mutex mutex_;
  std::shared_ptr<Exchange> kept_;
};

}  // namespace jmo
