// The records in RAM of a store on disk, and the threads that read experts into them.
//
// It is an LRU cache: a record is reused only when nobody holds it and no read is writing to it, and the one that has
// been idle longest goes first. Nothing here makes a CUDA call or waits for anything but the disk, so the workers may
// use it.
#pragma once

#include <list>
#include <unordered_map>
#include <utility>

#include "store/layers.h"
#include "store/stored_expert.h"
#include "workers/mail_work.h"

namespace jmo {

// Every method may be called from any thread, and none waits.
class RecordCache {
 public:
  // Who holds a record, in order of priority. The workers need only the disk to finish with one, a hosted call also
  // needs the device, and the manager needs Python. A holder must never wait for a later one, so each may hold fewer
  // records than the one before it.
  enum Holder { kWorkers, kCall, kManager, kHolders };
  // The fewest records that must stay outside the map: two for a swap, one for a hosted call and one for the workers.
  static constexpr int kFewestPassing = 4;

  // `experts` outlives the cache, and does not change once there are records.
  RecordCache(Backend& backend, const Layers& layers, const std::unordered_map<int, StoredExpert>& experts);
  ~RecordCache();

  // Once for each size class. All but `passing` of them may stay in the map.
  void add_records(int size_class, std::span<char* const> records, int passing);

  // read, find and blank return null if the holder already has as many records as it may.
  // Holds the expert's record, and starts to read it unless it is cached or on its way.
  Hold read(int expert, Holder holder);
  // For the manager: holds the expert's record only if its read has ended.
  Hold find(int expert);
  // For the manager: holds a record to copy a slot into. The cache does not know whose bytes it gets.
  Hold blank(int size_class);
  // Drops the expert from the cache. Its record is the first to be reused, once nobody holds it.
  void forget(int expert);
  // The experts that have arrived, and that nobody holds.
  std::vector<int> idle_experts(int size_class);

  // Prefetches these experts, all of one size class, in order and while the disk has nothing else to do. The list
  // replaces the last one, and is only a hint.
  void read_ahead(std::span<const int> experts);
  // Whether no read is under way or listed.
  bool is_quiet();
  bool has_failed() const { return has_failed_; }
  uint64_t bytes_read() const { return bytes_read_; }

 private:
  struct Record;
  using Records = std::list<Record>;

  struct Record : Arrival {
    int size_class = 0;
    int expert = -1;           // its key in `named_`, or -1
    int holds[kHolders] = {};  // Entry h counts the holds of h and all later holders. A read is one of kWorkers.
    // The read that fills it. `urgency` is the highest-priority holder that has asked for it, or kHolders for a
    // prefetch.
    const StoredExpert* source = nullptr;
    std::vector<ReadPiece> pieces;
    size_t taken = 0, finished = 0;
    Holder urgency = kHolders;
  };

  struct SizeClass {
    Records idle, busy;  // The first idle one is the next to be reused.
    int held[kHolders] = {}, most[kHolders] = {};
  };

  // The caller of these holds the mutex.
  bool may_hold(const Record& record, Holder holder) const;
  void count_hold(Records::iterator record, Holder holder, int change);
  Hold hold(Records::iterator record, Holder holder);
  void start_read(Records::iterator record, int expert);
  void unname(Record& record);
  std::optional<Records::iterator> most_urgent();
  void start_ahead();

  void serve();

  Backend& backend_;
  const Layers& layers_;
  const std::unordered_map<int, StoredExpert>& experts_;
  std::atomic<uint64_t> bytes_read_ = 0;
  std::atomic<bool> has_failed_ = false;
  std::mutex mutex_;
  std::condition_variable changed_;
  SizeClass classes_[kSizeClasses];
  std::unordered_map<int, Records::iterator> named_;
  std::vector<Records::iterator> reading_;  // oldest first
  std::deque<int> ahead_;
  bool stopping_ = false;
  std::vector<std::thread> threads_;
};

}  // namespace jmo
