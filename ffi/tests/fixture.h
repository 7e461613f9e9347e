// The only place where tests build a Shape, a Matrix, a View or a Pool.
#pragma once

#include <algorithm>
#include <future>

#include "pool/pool.h"
#include "protocol/captured.h"
#include "store/memory.h"
#include "store/record_cache.h"
#include "testing/faulty_backend.h"
#include "tests/harness.h"
#include "tests/model.h"

namespace jmo::test {

// For what must happen, on however busy a machine; for what must not; and for a limit that is meant to run out.
constexpr Seconds kTimeLimit{30}, kAWhile{0.05}, kShortLimit{0.5};

inline Shape make_shape(DType dtype = DType::kBFloat16, int hidden = 64, int width = 64, bool biases = false) {
  Shape shape{};
  shape.experts = kExperts, shape.hidden = hidden, shape.width = width, shape.biases = biases;
  shape.dtype = dtype;
  return shape;
}

inline Matrix make_matrix(Format format, int rows, int columns) {
  Matrix matrix{};
  matrix.format = format, matrix.rows = rows, matrix.columns = columns;
  return matrix;
}

enum class Handler { kCaptured, kHosted };
constexpr Handler kHandlers[] = {Handler::kCaptured, Handler::kHosted};
constexpr Host kHosts[] = {Host::kAll, Host::kOffloaded, Host::kDisk};

struct Setup {
  Shape shape = make_shape();
  int resident = 4;  // the first experts of each layer
  Misses misses = Misses::kCpu;
  Host host = Host::kAll;
  int threads = 2;
  int swaps = 1;  // at once; there are as many spare slots
  std::string tier = "";
  Seconds timeout = kTimeLimit;
  int pins = -1;  // that succeed; -1 for all
  bool shift_addresses = false, watchdog = false;
  int evictions = 0;  // for which a store without duplicates has room
  int kept = 0;       // in RAM by a store on disk: at first, the first experts without a slot
};

// A started pool on the CPU backend, with faults that are all off.
struct Rig {
  static constexpr int kStaging = 2;

  explicit Rig(const Setup& setup = {}) : model(setup.shape), shape(setup.shape) {
    PoolOptions options;
    options.misses = setup.misses;
    options.store.host = setup.host, options.store.timeout = setup.timeout;
    faults->pins_until_refusal = setup.pins;
    faults->shift_addresses = setup.shift_addresses, faults->watchdog = setup.watchdog;
    const auto backend = make_faulty_backend(make_cpu_backend(), faults);
    pool = std::make_shared<Pool>(std::make_unique<Runtime>(backend, setup.threads, setup.tier, setup.timeout), shape,
                                  options);
    const bool disk = setup.host == Host::kDisk;
    pool->set_layers(std::vector(kLayers, model.kind), kExperts, std::vector{model.kind.record_bytes()});
    add_slots(kLayers * setup.resident + setup.swaps);
    pool->add_staging(allocate(kStaging));
    for (int e = 0; e < kAllExperts; ++e) pool->add_expert(e, disk ? model.in_file(e) : model.in_memory(e));
    const auto admit = [&] {
      for (int e = 0; e < kAllExperts; ++e) {
        if (e % kExperts < setup.resident) pool->admit(e);
      }
    };
    if (!disk) admit();
    const int records = disk ? setup.kept + RecordCache::kFewestPassing : setup.swaps + setup.evictions;
    pinned = pool->seal(std::vector{records}, std::vector{setup.kept});
    if (disk) admit();
    for (int e = 0, kept = 0; disk && e < kAllExperts && kept < setup.kept; ++e) {
      if (!resident(e)) pool->keep(e), ++kept;
    }
    pool->reserve(std::vector{setup.swaps});
    pool->start();
    can_capture = pool->capturable();
  }

  ~Rig() {
    faults->hold_copies = faults->hold_workers = faults->hold_reads = false;
    if (pool) pool->close();
  }

  Range allocate(int slots) {
    const size_t bytes = slots * model.kind.record_bytes();
    return {device_memory.emplace_back(map_pages(bytes)).get(), bytes};
  }
  Range add_slots(int count) {
    const Range range = allocate(count);
    pool->add_slots(0, range);
    return range;
  }

  // Like the library, this falls back on the hosted handler in a pool that cannot capture.
  Batch run(Handler handler, Batch batch) {
    call(handler, batch);
    return batch;
  }
  void call(Handler handler, Batch& batch) {
    handler == Handler::kCaptured&& can_capture ? pool->run_captured(batch.call()) : pool->run_hosted(batch.call());
  }

  void queue(int incoming, int outgoing) {
    Move move{};
    move.incoming = incoming, move.outgoing = outgoing;
    pool->queue(move);
  }

  // Steps the manager until a swap ends, and returns nothing if none does within `limit`.
  std::vector<Outcome> advance_for(Seconds limit) {
    std::vector<Outcome> outcomes;
    poll_until(limit, [&] { return !(outcomes = pool->advance()).empty(); });
    return outcomes;
  }

  bool resident(int expert) { return is_resident(pool->places()[expert]); }

  // No two experts share a place, each still has its own weights, and both handlers find them.
  void check_whole() {
    std::vector<Place> places = pool->places();
    std::erase(places, kOnDisk);
    std::sort(places.begin(), places.end());
    CHECK(std::adjacent_find(places.begin(), places.end()) == places.end());
    std::vector<char> record(model.kind.record_bytes());
    for (int e = 0; e < kAllExperts; ++e) {
      pool->read_record(e, record.data());
      CHECK(record == model.record(e), "expert ", e);
    }
    for (int layer = 0; layer < kLayers; ++layer) {
      Batch batch(shape, {0, 1, 2, 3, 4, 5, 6, 7});
      batch.layer = layer;
      for (const Handler handler : kHandlers) model.check(run(handler, batch));
    }
  }

  Model model;
  const Shape shape;
  const std::shared_ptr<Faults> faults = std::make_shared<Faults>();
  std::vector<Memory> device_memory;
  std::shared_ptr<Pool> pool;
  bool pinned, can_capture;
};

// A group that is like a GPU in that it can neither wake the workers nor help them.
struct RemoteThreads {
  template <class Body>
  void each(int n, Body body) const {
    for (int i = 0; i < n; ++i) body(i);
  }
  uint64_t now() const { return now_ns(); }
  void pause() const { std::this_thread::yield(); }
};

// The memory of the protocol with no pool around it, so that a test can take a call's steps one at a time.
// Every expert starts in the store.
struct Bare {
  explicit Bare(Seconds timeout = kTimeLimit) {
    for (int e = 0; e < kAllExperts; ++e) map.push_back(in_store(records.emplace_back(model.record(e)).data()));
    view.shape = model.shape, view.layers = kLayers, view.misses = Misses::kCpu;
    view.timeout_ns = timeout.count() * 1e9;
    view.control = &control, view.map = map.data(), view.kinds = kinds.data();
    view.board = reinterpret_cast<Board*>(board.get()), view.mail = reinterpret_cast<float*>(mail.get());
  }

  // The call stays in its lane.
  Ticket plan(Batch& batch) const {
    Planning planning;
    Plan plan;
    plan_call(RemoteThreads{}, view, batch.call(), planning, plan, [&] { return batch.call().ids; });
    return plan.ticket;
  }

  Receipt apply(const std::vector<Change>& changes) const {
    Edit edit;
    for (const Change& change : changes) edit.change[edit.count++] = change;
    Receipt receipt;
    uint32_t refused;
    apply_edit(RemoteThreads{}, view, edit, &receipt, refused);
    return receipt;
  }

  const Model model{make_shape()};
  std::vector<std::vector<char>> records;
  const std::vector<Kind> kinds = std::vector(kLayers, model.kind);
  std::vector<Place> map;
  Control control{};
  const Memory board = map_pages(sizeof(Board));
  const Memory mail = map_pages(sizeof(float) * kMailboxes * View::kMailRows * model.shape.padded_hidden());
  View view{};
};

// A call on another thread that has read the map, and computes nothing until finish(). It must name a resident expert.
class PausedCall {
 public:
  PausedCall(Rig& rig, Handler handler, Batch batch) : batch_(std::move(batch)) {
    occupier_ = std::async(std::launch::async, [&rig, this] { rig.pool->runtime().workers().run(gate_); });
    CHECK(poll_until(kTimeLimit, [&] { return gate_->entered.load(); }));
    caller_ = std::async(std::launch::async, [&rig, handler, this] { rig.call(handler, batch_); });
    CHECK(poll_until(kTimeLimit, [&] { return is_routed(&batch_.routes.back()); }));
  }
  ~PausedCall() { gate_->open = true; }

  const Batch& finish() {
    gate_->open = true;
    occupier_.get(), caller_.get();
    return batch_;
  }

 private:
  // Occupies the workers, who serve one caller at a time. It has no pieces, so the paused call cannot be drawn into it.
  struct Gate final : Work {
    int next_phase(int) override {
      entered = true;
      poll_until(kTimeLimit, [&] { return open.load(); });
      return 0;
    }
    void run(const Kernels&, int) override {}
    std::atomic<bool> entered = false, open = false;
  };

  // A deliberate race: routes are the only sign of having read the map that both handlers give.
  __attribute__((no_sanitize("thread"), noinline)) static bool is_routed(const volatile Route* route) {
    return *route != Route::kNone;
  }

  Batch batch_;
  const std::shared_ptr<Gate> gate_ = std::make_shared<Gate>();
  std::future<void> occupier_, caller_;
};

}  // namespace jmo::test
