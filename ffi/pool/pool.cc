#include "pool/pool.h"

#include "store/memory.h"

namespace jmo {
namespace {

using enum Direction;

size_t board_bytes(const Shape& shape) {
  return sizeof(Board) + sizeof(float) * kMailboxes * View::kMailRows * shape.padded_hidden();
}

// For what a graph may read after close().
char* allocate_for_ever(Backend& backend, size_t bytes) {
  const Memory memory = backend.allocate(bytes);
  keep_for_ever(memory);
  return memory.get();
}

// Without a watchdog there is none.
Gate make_gate(Backend& backend) {
  constexpr size_t kPage = 4096;
  if (!backend.has_watchdog()) return {};
  const Memory page = map_pages(kPage), pin = backend.pin(page.get(), kPage);
  if (!pin) return {};
  keep_for_ever(page), keep_for_ever(pin);
  return {reinterpret_cast<uint32_t*>(page.get()), reinterpret_cast<uint32_t*>(pin.get())};
}

View make_view(Backend& backend, const Shape& shape, const PoolOptions& options, char* board, char* board_pin,
               Gate gate) {
  constexpr uint64_t kPatienceNs = 250'000'000;  // It leaves most of a watchdog's 2 s to take_over.
  // Without a GPU there is no PCIe to share misses with.
  const Misses misses = options.misses == Misses::kAuto && !backend.is_gpu() ? Misses::kCpu : options.misses;
  return {.shape = shape,
          .misses = misses,
          .timeout_ns = uint64_t(options.store.timeout.count() * 1e9),
          .control = reinterpret_cast<Control*>(allocate_for_ever(backend, sizeof(Control))),
          .board = reinterpret_cast<Board*>(board),
          .mail = reinterpret_cast<float*>(board + sizeof(Board)),
          .board_shift = board_pin ? board_pin - board : 0,
          .patience_ns = gate.on_host ? kPatienceNs : 0,
          .gate = gate};
}

}  // namespace

Pool::Pool(std::unique_ptr<Runtime> runtime, const Shape& shape, const PoolOptions& options)
    : backend_(runtime->backend()),
      options_(options),
      layers_{shape},
      board_(map_pages(board_bytes(shape))),
      gate_(make_gate(*backend_)),
      board_pin_(gate_.on_host || !backend_->has_watchdog() ? backend_->pin(board_.get(), board_bytes(shape))
                                                            : nullptr),
      view_(make_view(*backend_, shape, options, board_.get(), board_pin_.get(), gate_)),
      stream_(backend_->new_stream()),
      pages_(*backend_, options.store.timeout),
      store_((is_on_disk() ? make_disk_store : make_ram_store)(*backend_, layers_, options.store)),
      log_(view_),
      swapper_(*backend_, view_, layers_, ledger_, *store_),
      runtime_(std::move(runtime)),
      workers_(runtime_->workers()),
      hosted_(*backend_, view_, layers_, ledger_, *store_, log_, workers_),
      overseer_(view_, workers_) {}

template <class Body>
auto Pool::failing_on_error(Body body) {
  check();
  try {
    return body();
  } catch (const std::exception& error) {
    fail(error.what());
    throw;
  }
}

void Pool::set_layers(std::vector<Kind> kinds, int most_experts, std::span<const size_t> slot_bytes) {
  if (started_) throw Error("layers cannot join a pool that has started");
  if (slot_bytes.empty() || slot_bytes.size() > kSizeClasses)
    throw Error("a pool has 1 to ", kSizeClasses, " sizes of slot");
  Shape shape = view_.shape;
  shape.experts = most_experts, shape.width = 1;
  for (const Kind& kind : kinds) {
    if (kind.record_bytes() > slot_bytes.back())
      throw Error("a record of ", kind.record_bytes(), " bytes does not fit a slot");
    for (const Format format : kind.format) view_.cells.include(format);
    if (kind.experts > most_experts) throw Error("a layer has more than ", most_experts, " experts");
    shape.width = std::max(shape.width, kind.width);
  }
  const Renumbering renumbering{view_.shape.experts, shape.experts};
  ledger_.resize(kinds.size(), renumbering);
  if (renumbering.before != renumbering.after) store_->renumber(renumbering);
  view_.layers = kinds.size();
  view_.shape = layers_.shape = shape;
  layers_.kinds = std::move(kinds), layers_.slot_sizes = {};
  std::ranges::copy(slot_bytes, layers_.slot_sizes.bytes);
  view_.slot_sizes = layers_.slot_sizes;
}

void Pool::add_expert(int expert, const StoredExpert& stored) {
  store_->add(expert, stored);
  place_at_load(expert, store_->place(expert));
}

void Pool::admit(int expert) {
  failing_on_error([&] {
    char* slot;
    Transfer transfer;
    const auto has_begun = [&] {
      std::lock_guard lock(swapper_mutex_);
      if (!store_->prepare_swap(expert, -1)) return false;
      transfer = store_->swap_in(expert, slot = swapper_.take_slot(layers_.size_class(expert)));
      return true;
    };
    if (!poll_until(timeout(), has_begun)) throw Error("filling a slot did not finish in ", timeout().count(), " s");
    transfer.done->wait(timeout(), "filling a slot");
    place_at_load(expert, in_slot(slot));
    store_->drop(expert);
  });
}

void Pool::evict(int expert) {
  failing_on_error([&] {
    char* slot = address(ledger_.place(expert));
    if (const auto written = store_->write_back(expert, slot)) written->wait(timeout(), "emptying a slot");
    place_at_load(expert, store_->place(expert));
    std::lock_guard lock(swapper_mutex_);
    swapper_.add_slot(layers_.size_class(expert), slot);
  });
}

bool Pool::seal(std::span<const int> records, std::span<const int> kept) {
  return failing_on_error([&] { return store_->seal(records, kept) && board_pin_; });
}

void Pool::keep(int expert) {
  failing_on_error([&] {
    store_->keep(expert);
    place_at_load(expert, store_->place(expert));
  });
}

void Pool::place_at_load(int expert, Place place) {
  const Change change{uint64_t(expert), 0, place};
  ledger_.apply({&change, 1});
}

void Pool::start() {
  failing_on_error([&] {
    const std::vector<Place> places = ledger_.places();
    for (size_t expert = 0; expert < places.size(); ++expert) {
      if (layers_.has(expert) && !is_resident(places[expert])) has_misses_ = true;
    }
    if (capturable()) {
      view_.map = reinterpret_cast<Place*>(allocate_for_ever(*backend_, places.size() * sizeof(Place)));
      copy_now(view_.map, places.data(), places.size() * sizeof(Place), kToDevice);
      const size_t kind_bytes = view_.layers * sizeof(Kind);
      char* kinds = allocate_for_ever(*backend_, kind_bytes);
      copy_now(kinds, layers_.kinds.data(), kind_bytes, kToDevice);
      view_.kinds = reinterpret_cast<const Kind*>(kinds);
      share_mappings();
      // A first guess, in which a worker reads 6 GB/s and PCIe carries 40.
      const size_t bytes = std::ranges::max(layers_.slot_sizes.bytes);
      const auto cost = [&](double gb_per_s) { return uint32_t(std::clamp(bytes / gb_per_s, 1e3, 1e9)); };
      const Costs costs{cost(6.0 * workers_.count()), cost(40)};
      copy_now(&view_.control->costs, &costs, sizeof costs, kToDevice);
      if (view_.misses == Misses::kAuto || view_.misses == Misses::kCpu || view_.partly_pinned)
        workers_.watch_mailboxes(view_, store_->fetcher());
    }
    bytes_loaded_ = store_->bytes_read();
    started_ = true;
  });
}

void Pool::share_mappings() {
  std::vector<Mapping> mappings = store_->mappings();
  const bool all_pinned = std::ranges::all_of(mappings, &Mapping::pinned);
  view_.partly_pinned = view_.misses != Misses::kCallback && (!all_pinned || is_on_disk());
  if (all_pinned && std::ranges::none_of(mappings, &Mapping::shift)) return;
  std::ranges::sort(mappings, {}, &Mapping::start);
  const size_t bytes = mappings.size() * sizeof(Mapping);
  mappings_ = backend_->allocate(bytes);
  copy_now(mappings_.get(), mappings.data(), bytes, kToDevice);
  view_.mappings = reinterpret_cast<const Mapping*>(mappings_.get());
  view_.mapping_count = mappings.size();
}

void Pool::add_slots(int size_class, Range memory) {
  const size_t bytes = size_class >= 0 && size_class < kSizeClasses ? layers_.slot_sizes.bytes[size_class] : 0;
  if (!bytes) throw Error("the pool has no size class ", size_class);
  std::lock_guard lock(swapper_mutex_);
  for (size_t at = 0; at + bytes <= memory.bytes; at += bytes) swapper_.add_slot(size_class, memory.start + at);
}

void Pool::add_staging(Range memory) {
  for (char* slot : largest_slots({&memory, 1})) hosted_.add_staging(slot);
}

std::vector<char*> Pool::largest_slots(std::span<const Range> memory) const {
  const size_t bytes = std::ranges::max(layers_.slot_sizes.bytes);
  std::vector<char*> slots;
  for (const Range range : memory) {
    for (size_t at = 0; at + bytes <= range.bytes; at += bytes) slots.push_back(range.start + at);
  }
  return slots;
}

int64_t Pool::begin_prompt(std::vector<const void*> layer_operands, std::span<const Range> room) {
  return failing_on_error([&] { return hosted_.begin_prompt(std::move(layer_operands), largest_slots(room)); });
}

void Pool::end_prompt(int64_t prompt) {
  failing_on_error([&] { hosted_.end_prompt(prompt); });
}

void Pool::reserve(std::span<const int> swaps) {
  std::lock_guard lock(swapper_mutex_);
  recall_loans();
  const bool uploads = capturable() && (view_.misses == Misses::kAuto || view_.misses == Misses::kUpload);
  for (size_t size_class = 0; size_class < swaps.size(); ++size_class) {
    const int slots = swaps[size_class];
    swapper_.reserve(size_class, slots, uploads && slots >= 4 ? slots / 2 : 0);
  }
}

void Pool::withdraw(std::span<const Range> ranges) {
  failing_on_error([&] {
    std::unique_lock lock(swapper_mutex_);
    recall_loans();
    swapper_.withdraw(ranges);
    lock.unlock();
    settle();
  });
}

// The caller holds the swapper's mutex.
void Pool::recall_loans() {
  failing_on_error([&] {
    if (!swapper_.idle()) throw Error("slots cannot be rearranged while swaps are under way");
    if (!swapper_.has_loans()) return;
    swapper_.start_recall();
    if (!poll_until(timeout(), [&] { return check(), swapper_.finish_recall(); })) {
      throw Error("a call kept a lent slot for ", timeout().count(), " s");
    }
  });
}

void Pool::copy(std::span<const Copy> copies, Direction direction) {
  failing_on_error([&] { pages_.copy(copies, direction); });
}

void Pool::run_captured(const Call& call) {
  if (!call.choices()) return;
  try {
    if (!started_ || !view_.map || call.tokens > kExactTokens || call.choices() > kMaxChoices) {
      throw Error("a call of ", call.tokens, " tokens cannot be captured in this pool");
    }
    backend_->run_captured(view_, call, workers_);
  } catch (const std::exception& error) {
    fail(error.what());
    backend_->poison(view_.shape, call);
  }
}

void Pool::run_hosted(const Call& call) {
  if (!call.choices()) return;
  try {
    check();
    if (!started_) throw Error("the pool was called before it started");
    hosted_.run(call);
  } catch (const std::exception& error) {
    fail(error.what());
    backend_->poison(view_.shape, call);
  }
}

Usage Pool::take_usage() {
  hosted_.collect();
  Usage usage = log_.take();
  // A GPU cannot wake a sleeping thread, so the workers stay up while calls keep coming.
  if (has_misses_ && workers_.watching() && backend_->is_gpu() && !usage.call_layer.empty()) workers_.expect_mail();
  return usage;
}

void Pool::queue(Move move) {
  check();
  std::lock_guard lock(swapper_mutex_);
  swapper_.queue(move);
  has_misses_ = true;
}

std::vector<Outcome> Pool::advance() {
  return failing_on_error([&] {
    std::lock_guard lock(swapper_mutex_);
    swapper_.advance();
    return swapper_.take_outcomes();
  });
}

std::vector<Outcome> Pool::finish() {
  settle();
  std::lock_guard lock(swapper_mutex_);
  return swapper_.take_outcomes();
}

void Pool::settle() {
  for (bool idle = false; !idle;) {
    const auto progressed = [&] {
      return failing_on_error([&] {
        std::lock_guard lock(swapper_mutex_);
        const bool moved = swapper_.advance();
        return (idle = swapper_.idle()) || moved;
      });
    };
    if (!poll_until(timeout(), progressed)) throw Error("no swap made progress in ", timeout().count(), " s");
  }
}

Seconds Pool::swap_time() {
  std::lock_guard lock(swapper_mutex_);
  return swapper_.swap_time();
}

std::vector<int32_t> Pool::moving() {
  std::lock_guard lock(swapper_mutex_);
  return swapper_.moving();
}

Uploads Pool::uploads() {
  std::lock_guard lock(swapper_mutex_);
  return swapper_.uploads();
}

void Pool::read_record(int expert, char* to) {
  check();
  if (!layers_.has(expert)) throw Error("the pool has no expert ", expert);
  const Kind& kind = layers_.kind_of(expert);
  const Ledger::Reader places(ledger_, expert, 1);
  if (is_resident(places[0])) return copy_now(to, address(places[0]), kind.record_bytes(), kToHost);
  memcpy(to, store_->borrow(expert, places[0], true)->record(), kind.record_bytes());
}

std::map<std::string, uint64_t> Pool::stats() {
  const Counters captured = backend_->counters(view_);
  const HostedCalls::Totals hosted = hosted_.totals();
  const Traffic& traffic = hosted_.traffic();
  return {{"hits", captured.hits + hosted.hits},
          {"misses", captured.misses + hosted.misses},
          {"cpu_experts", captured.cpu_experts + hosted.cpu_experts},
          {"uploads", captured.uploads + hosted.uploads},
          {"cpu_wait_ns", captured.cpu_wait_ns},
          {"kept_uploads", swapper_.kept_uploads()},
          {"copies", traffic.copies},
          {"waits", traffic.waits},
          {"wait_ns", traffic.wait_ns},
          {"hosted_calls", hosted.calls},
          {"routing_waits", hosted.routing_waits},
          {"lost_calls", log_.lost()},
          {"bytes_read", store_->bytes_read() - bytes_loaded_}};
}

void Pool::check() {
  const uint32_t status = atomic::load(view_.board->status);
  if (status == kHealthy) return;
  if (status == kClosed) throw Error("the pool is closed");
  std::lock_guard lock(failure_mutex_);
  const double limit = timeout().count();
  if (status == kWorkersStalled) throw Error("the pool failed: the CPU workers made no progress in ", limit, " s");
  if (status == kReadStalled) throw Error("the pool failed: a read from disk did not finish in ", limit, " s");
  if (status == kWorkerThrew) throw Error("the pool failed: a CPU worker failed: ", workers_.failure());
  if (status == kLanesStalled) throw Error("the pool failed: a call found no free lane in time");
  if (status == kNoSuchLayer) throw Error("the pool failed: a call named a layer outside 0 to ", view_.layers - 1);
  throw Error("the pool failed: ", failure_.empty() ? "a layer call failed" : failure_);
}

void Pool::fail(const std::string& reason) {
  std::lock_guard lock(failure_mutex_);
  if (failure_.empty()) failure_ = reason;
  if (atomic::load(view_.board->status) != kHealthy) return;
  atomic::store<uint32_t>(view_.board->status, kFailed);
  if (!view_.map) return;
  Edit edit;
  edit.status = kFailed;
  try {
    backend_->edit(view_, edit, nullptr);
  } catch (const Error&) {
    // A device that takes no edit runs no call either.
  }
}

bool Pool::close() {
  std::lock_guard lock(swapper_mutex_);
  const bool healthy = atomic::load(view_.board->status) == kHealthy;
  if (healthy) atomic::store<uint32_t>(view_.board->status, kClosed);
  const auto lanes_empty = [&] {
    if (!view_.map) return true;
    Edit edit;
    edit.status = kClosed;
    backend_->edit(view_, edit, &view_.board->receipt)->wait(timeout(), "closing");
    const uint32_t* turn = view_.board->receipt.turn;
    return std::none_of(turn, turn + kLanes, [](uint32_t t) { return t % 2; });
  };
  try {
    // A failed hosted call holds its places for ever, so then its streams are all there is to wait for.
    return poll_until(timeout(), lanes_empty) && poll_until(timeout(), [&] { return swapper_.abandon(); }) &&
           hosted_.drained() && pages_.drained() && (!bounced_ || bounced_->done()) &&
           poll_until(timeout(), [&] { return workers_.resume(), workers_.idle() && store_->stop_reading(); }) &&
           (!healthy || poll_until(timeout(), [&] { return !ledger_.has_readers_before(UINT64_MAX); }));
  } catch (const Error&) {
    return false;
  }
}

// Copies to or from the device through a buffer of the pool's, since a copy that is given up on may still run.
void Pool::copy_now(void* to, const void* from, size_t bytes, Direction direction) {
  std::lock_guard lock(bounce_mutex_);
  if (bounced_) bounced_->wait(timeout(), "an earlier copy");
  bounce_.resize(bytes);
  if (direction == kToDevice) memcpy(bounce_.data(), from, bytes);
  stream_->copy(direction == kToDevice ? to : bounce_.data(), direction == kToDevice ? bounce_.data() : from, bytes);
  (bounced_ = stream_->record())->wait(timeout(), "a copy");
  if (direction == kToHost) memcpy(to, bounce_.data(), bytes);
}

}  // namespace jmo
