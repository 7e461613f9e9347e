// The records in RAM of a store on disk, and the threads that read experts into them.
//
// A record is reused only when nobody holds it and no read is writing to it, and then the one that has been idle for
// longest goes first. Nothing here makes a CUDA call or waits for anything but the disk, so the workers may use it.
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
  // Each may have to wait for those before it to let go, and never for those after it: the workers need only the disk,
  // a hosted call also needs the device, and the manager needs Python. So each leaves some records to those before it.
  enum Holder { kWorkers, kCall, kManager, kHolders };
  // That no map names. A swap needs two, and the two other holders one each.
  static constexpr int kFewestPassing = 4;

  // `experts` outlives the cache, and does not change once there are records.
  RecordCache(Backend& backend, const Layers& layers, const std::unordered_map<int, StoredExpert>& experts);
  ~RecordCache();

  // Once for each size class. All but `passing` of them may stay in the map.
  void add_records(int size_class, std::span<char* const> records, int passing);

  // These three return null if the holder has all that it may. The first starts to read the expert unless it is there.
  Hold read(int expert, Holder holder);
  // For the manager: only if the expert has arrived.
  Hold find(int expert);
  // For the manager to fill. It never becomes any expert's here.
  Hold blank(int size_class);
  // Its record goes first, once nobody holds it.
  void forget(int expert);
  // The experts that have arrived, and that nobody holds.
  std::vector<int> idle_experts(int size_class);

  // Reads these, of one size class, in order and while the disk has nothing else to do. It replaces the last such list,
  // and promises nothing.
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
    int expert = -1;           // by which it is found
    int holds[kHolders] = {};  // of each holder and those after it. A read counts as one of the first.
    // Of its read. The most urgent is that of the first holder.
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
