// Measures the machine, so that a result can stand beside its floor.
#pragma once

#include "store/backend.h"

namespace jmo {

// In bytes per second.
struct Bandwidths {
  double memory;    // read by `threads` threads that do nothing else
  double pcie;      // from pinned memory to the device
  double together;  // the sum of both, running at once
};

// Takes about a second, and `bytes` of RAM, which should be well above the size of the CPU's caches.
Bandwidths measure_bandwidths(Backend& backend, int threads, size_t bytes);

// Bytes per second of reads from all over a file, many at once and past the page cache. It takes 0.3 s.
double measure_disk(File& file);

}  // namespace jmo
