// One pool's native state, and its life: loading, started, then closed or failed.
#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <string>

#include "pool/hosted.h"
#include "pool/page_copier.h"
#include "pool/runtime.h"
#include "pool/swapper.h"
#include "workers/overseer.h"

namespace jmo {

struct PoolOptions {
  Misses misses = Misses::kAuto;
  StoreOptions store;
};

// Every method may be called from any thread.
class Pool {
 public:
  Pool(std::unique_ptr<Runtime> runtime, const Shape& shape, const PoolOptions& options);

  // Loading, before start(). These block until they are done.
  // `slot_bytes` rise to at least any record's size. They cannot change once there are slots or, without duplicates,
  // experts.
  // No layer has more than `most_experts`, by which experts are numbered; see Layers.
  void set_layers(std::vector<Kind> kinds, int most_experts, std::span<const size_t> slot_bytes);
  void add_expert(int expert, const StoredExpert& stored);
  void admit(int expert);
  void evict(int expert);
  // See Store::seal. Experts on disk are admitted after this, or kept in RAM.
  bool seal(std::span<const int> records, std::span<const int> kept = {});
  void keep(int expert);
  void start();

  // These two fill memory of the device, which the caller keeps until it is withdrawn or the pool is closed.
  void add_slots(int size_class, Range memory);
  void add_staging(Range memory);  // for hosted uploads
  // These two are for a pool with no swap under way, and may block. Each `withdraw` needs a new `reserve`.
  // Sets free slots of each size class aside for swaps.
  void reserve(std::span<const int> swaps);
  // Moves the experts in these ranges to free slots elsewhere. Once it returns, no call touches the ranges.
  void withdraw(std::span<const Range> ranges);

  // See PageCopier::copy.
  void copy(std::span<const Copy> copies, Direction direction);

  // Between these two calls, the pool knows a hosted call's layer without reading it: the call is of layer i if its
  // `layer` operand lies at layer_operands[i]. Such a call waits for its ids only if an expert of that layer has no
  // slot. It uploads through `room`, and then starts to upload the next layer's likely misses. Give room only to a pool
  // that may upload.
  // The caller keeps the operands unchanged, and keeps the room until end_prompt returns or, if either throws, until
  // the pool is closed. Only end_prompt blocks.
  int64_t begin_prompt(std::vector<const void*> layer_operands, std::span<const Range> room);
  void end_prompt(int64_t prompt);

  // A call that fails, or finds the pool failed, returns NaN.
  void run_captured(const Call& call);
  void run_hosted(const Call& call);

  // The manager's side. Only finish() blocks: until every swap is published and its old slot is free.
  Usage take_usage();
  void rank(std::span<const float> scores) { store_->rank(scores); }
  void queue(Move move);
  std::vector<Outcome> advance();
  std::vector<Outcome> finish();
  Seconds swap_time();
  std::vector<int32_t> moving();
  Uploads uploads();

  void read_record(int expert, char* to);
  std::vector<Place> places() const { return ledger_.places(); }
  std::shared_ptr<File> file() { return store_->file(); }
  std::map<std::string, uint64_t> stats();
  const View& view() const { return view_; }
  const Shape& shape() const { return view_.shape; }
  bool is_gpu() const { return backend_->is_gpu(); }
  // Otherwise every call must be hosted.
  bool capturable() const { return board_pin_ && (options_.store.grouped || !is_on_disk()); }
  Runtime& runtime() { return *runtime_; }
  // See Runtime::add_table. The kernel that reads it needs the board too.
  std::optional<int> add_table(const NgramTable& table) {
    return board_pin_ || !is_gpu() ? runtime_->add_table(table) : std::nullopt;
  }
  Seconds timeout() const { return options_.store.timeout; }

  // For good: every later call returns NaN.
  void fail(const std::string& reason);
  // Throws the reason if the pool has failed.
  void check();
  // Turns calls away, and waits for those inside and for copies. Returns whether the pool may be destroyed.
  bool close();

 private:
  template <class Body>
  auto failing_on_error(Body body);
  bool is_on_disk() const { return options_.store.host == Host::kDisk; }
  void place_at_load(int expert, Place place);
  void share_mappings();
  std::vector<char*> largest_slots(std::span<const Range> memory) const;
  void settle();
  void recall_loans();
  void copy_now(void* to, const void* from, size_t bytes, Direction direction);

  // Members are destroyed from the bottom up, so threads stop before the memory that they read goes.
  const std::shared_ptr<Backend> backend_;
  const PoolOptions options_;
  Layers layers_;
  Memory board_, mappings_;
  const Gate gate_;
  const Memory board_pin_;  // null if it or the gate was refused
  View view_;
  std::mutex bounce_mutex_;
  std::vector<char> bounce_;
  std::shared_ptr<Event> bounced_;
  std::unique_ptr<Stream> stream_;
  PageCopier pages_;
  std::unique_ptr<Store> store_;
  Ledger ledger_;
  RoutingLog log_;
  std::mutex swapper_mutex_;
  Swapper swapper_;
  const std::unique_ptr<Runtime> runtime_;
  Workers& workers_;
  HostedCalls hosted_;
  Overseer overseer_;
  std::mutex failure_mutex_;
  std::string failure_;
  uint64_t bytes_loaded_ = 0;  // from disk, before the start
  std::atomic<bool> started_ = false, has_misses_ = false;
};

}  // namespace jmo
