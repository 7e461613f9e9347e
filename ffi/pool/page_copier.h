// Copies pages of the KV cache, on the device or between it and ordinary RAM.
#pragma once

#include <mutex>
#include <vector>

#include "store/backend.h"

namespace jmo {

enum class Direction { kOnDevice, kToDevice, kToHost };

struct Copy {
  char* to;
  const char* from;
  size_t bytes;
};

// CUDA would pass pageable memory through a pinned buffer with one thread, at a fraction of PCIe's speed. Here several
// threads each have a buffer. Any thread may call it.
class PageCopier {
 public:
  PageCopier(Backend& backend, Seconds timeout) : backend_(backend), timeout_(timeout) {}

  // It blocks. If it throws, a copy may still be running.
  void copy(std::span<const Copy> copies, Direction direction);
  // Whether none may be.
  bool drained() const { return !unfinished_; }

 private:
  struct Channel {
    std::unique_ptr<Stream> stream;
    Memory buffer, pin;  // in this order, so that the pin goes first
  };

  void pass_through(Channel& channel, Copy copy, Direction direction);
  void finish(Stream& stream) { stream.record()->wait(timeout_, "copying pages of the KV cache"); }

  Backend& backend_;
  const Seconds timeout_;
  std::mutex mutex_;
  std::vector<Channel> channels_;
  std::atomic<int> unfinished_ = 0;
};

}  // namespace jmo
