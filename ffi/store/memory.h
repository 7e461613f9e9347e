// Host memory for records.
#pragma once

#include <map>
#include <mutex>
#include <vector>

#include "store/backend.h"

namespace jmo {

// Zeroed, page-aligned memory, in huge pages where the system has them. It takes no RAM until it is touched.
Memory map_pages(size_t bytes);

// For memory that the device may still touch. It stays listed, so that leak checkers know.
void keep_for_ever(std::shared_ptr<const void> memory);

// Waits for a stream's copies. Those of pageable memory usually block, but CUDA does not promise it. If the wait fails,
// a copy may still run, so `buffers` are never freed.
void await_copies(Stream& stream, Seconds limit, const char* what, std::shared_ptr<const void> buffers);

// Queues a copy, whose failure shows in the event. If this throws, nobody can tell when the copy ends, so the pool
// must fail, and the target is never reused.
Transfer start_transfer(Stream& stream, char* to, const char* from, size_t bytes);

// Hands out host records of one size. It grows in chunks until it is sealed.
class RecordHeap {
 public:
  RecordHeap(size_t record_bytes, int most_per_chunk);

  char* take();
  void give_back(char* record);
  // Stops growth once `spare` records are free.
  void seal(int spare);
  // Pins chunks until one is refused, adds their bytes to `pinned`, and returns whether that was all.
  bool pin(Backend& backend, size_t& pinned);
  // Unpins whole chunks, up to `bytes` in all, and returns how much.
  size_t unpin(size_t bytes);
  // One for each chunk.
  std::vector<Mapping> mappings() const;

 private:
  void grow(int records);

  struct Chunk {
    Memory pages;
    size_t bytes;
    Memory pin;  // after `pages`, so that it goes first
  };

  const size_t record_bytes_;
  const int per_chunk_;
  mutable std::mutex mutex_;
  std::vector<Chunk> chunks_;
  std::vector<char*> free_;
  bool sealed_ = false;
};

// A store's heaps, by the size of their records.
struct RecordHeaps {
  RecordHeap& of(size_t bytes, const Shape& shape) {
    return heaps.try_emplace(bytes, bytes, (shape.experts + 3) / 4).first->second;
  }
  // Returns false if the system refused any.
  bool pin(Backend& backend);
  std::vector<Mapping> mappings() const;

  std::map<size_t, RecordHeap> heaps;
};

}  // namespace jmo
