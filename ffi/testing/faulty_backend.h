// A backend that wraps a real one and makes it fail on demand. Only tests construct it.
#pragma once

#include <atomic>
#include <memory>

#include "store/backend.h"

namespace jmo {

// Tests may change these at any time. A countdown of n lets n pass and fails the next; -1 is off.
struct Faults {
  // Each copy first fills its target with NaN and then waits for up to this long.
  std::atomic<int> copy_delay_us = 0;
  std::atomic<bool> hold_copies = false;
  std::atomic<int> copies_until_failure = -1;
  // Each read from disk first fills its target with NaN, and then waits.
  std::atomic<bool> hold_reads = false;
  // All pins fail once this reaches zero.
  std::atomic<int> pins_until_refusal = -1;
  // The device sees memory that is pinned from now on at other addresses than the host does, as under WSL2.
  std::atomic<bool> shift_addresses = false;
  // During a captured call, touching such memory at the host's address is a segmentation fault.
  std::atomic<bool> hide_host_addresses = false;
  // Pools that are made from now on take the device to have a watchdog.
  std::atomic<bool> watchdog = false;
  // The work before a hosted call does not end, and so neither does its copy to pageable memory.
  std::atomic<bool> hold_caller = false;
  // These two affect the workers' own threads, not callers who help them.
  std::atomic<bool> hold_workers = false, workers_throw = false;
  // Each piece of CPU work waits for this long, on any thread.
  std::atomic<int> piece_delay_us = 0;
};

std::shared_ptr<Backend> make_faulty_backend(std::shared_ptr<Backend> real, std::shared_ptr<Faults> faults);

}  // namespace jmo
