#include "store/memory.h"

#include <sys/mman.h>

#include <algorithm>
#include <cerrno>
#include <cstring>

namespace jmo {
namespace {

constexpr size_t kHugePage = 2 << 20;
constexpr size_t kChunkBytes = 192 << 20;

}  // namespace

Memory map_pages(size_t bytes) {
  const size_t length = bytes + kHugePage;
  void* base = mmap(nullptr, length, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (base == MAP_FAILED) throw Error("cannot allocate ", bytes, " bytes of host memory: ", std::strerror(errno));
  char* start = reinterpret_cast<char*>(round_up(reinterpret_cast<intptr_t>(base), kHugePage));
#ifdef MADV_HUGEPAGE
  madvise(start, bytes / kHugePage * kHugePage, MADV_HUGEPAGE);  // Advice: a refusal costs only speed.
#endif
  return Memory(start, [=](char*) { munmap(base, length); });
}

void keep_for_ever(std::shared_ptr<const void> memory) {
  static std::mutex mutex;
  static auto* kept = new std::vector<std::shared_ptr<const void>>;
  std::lock_guard lock(mutex);
  kept->push_back(std::move(memory));
}

void await_copies(Stream& stream, Seconds limit, const char* what, std::shared_ptr<const void> buffers) {
  try {
    stream.record()->wait(limit, what);
  } catch (...) {
    keep_for_ever(std::move(buffers));
    throw;
  }
}

Transfer start_transfer(Stream& stream, char* to, const char* from, size_t bytes) {
  Transfer transfer{stream.record(), nullptr};
  try {
    stream.copy(to, from, bytes);
  } catch (const Error& error) {
    const auto failed = std::make_shared<HostEvent>();
    failed->set(error.what());
    return {failed, failed};
  }
  transfer.done = stream.record();
  return transfer;
}

RecordHeap::RecordHeap(size_t record_bytes, int most_per_chunk)
    : record_bytes_(record_bytes), per_chunk_(std::clamp<size_t>(kChunkBytes / record_bytes, 1, most_per_chunk)) {}

char* RecordHeap::take() {
  std::lock_guard lock(mutex_);
  if (free_.empty()) {
    if (sealed_) throw Error("no host record is free");
    grow(per_chunk_);
  }
  char* record = free_.back();
  free_.pop_back();
  return record;
}

void RecordHeap::give_back(char* record) {
  std::lock_guard lock(mutex_);
  free_.push_back(record);
}

void RecordHeap::seal(int spare) {
  std::lock_guard lock(mutex_);
  while (int(free_.size()) < spare) grow(std::min<int>(per_chunk_, spare - free_.size()));
  sealed_ = true;
}

bool RecordHeap::pin(Backend& backend, size_t& pinned) {
  std::lock_guard lock(mutex_);
  for (Chunk& chunk : chunks_) {
    chunk.pin = backend.pin(chunk.pages.get(), chunk.bytes);
    if (!chunk.pin) return false;
    pinned += chunk.bytes;
  }
  return true;
}

size_t RecordHeap::unpin(size_t bytes) {
  std::lock_guard lock(mutex_);
  size_t unpinned = 0;
  for (Chunk& chunk : chunks_) {
    if (chunk.pin && unpinned + chunk.bytes <= bytes) chunk.pin.reset(), unpinned += chunk.bytes;
  }
  return unpinned;
}

std::vector<Mapping> RecordHeap::mappings() const {
  std::lock_guard lock(mutex_);
  std::vector<Mapping> mappings;
  for (const Chunk& chunk : chunks_) {
    mappings.push_back({chunk.pages.get(), chunk.pin ? chunk.pin.get() - chunk.pages.get() : 0, bool(chunk.pin)});
  }
  return mappings;
}

void RecordHeap::grow(int records) {
  chunks_.push_back({map_pages(records * record_bytes_), records * record_bytes_, nullptr});
  for (int i = records - 1; i >= 0; --i) free_.push_back(chunks_.back().pages.get() + i * record_bytes_);
}

bool RecordHeaps::pin(Backend& backend) {
  bool all = true;
  size_t pinned = 0;
  for (auto& [bytes, heap] : heaps) all = all && heap.pin(backend, pinned);
  // At the system's limit, XLA and the exchanges of hosted calls would be refused their own pinned memory.
  size_t headroom = all ? 0 : std::min<size_t>(pinned / 8, 1 << 30);
  for (auto& [bytes, heap] : heaps) headroom -= heap.unpin(headroom);
  return all;
}

std::vector<Mapping> RecordHeaps::mappings() const {
  std::vector<Mapping> all;
  for (const auto& [bytes, heap] : heaps) std::ranges::copy(heap.mappings(), std::back_inserter(all));
  return all;
}

}  // namespace jmo
