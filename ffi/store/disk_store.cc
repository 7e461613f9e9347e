// The store for host="disk": every expert stays in its files, and RAM has the hottest of those without a slot.
#include "store/memory.h"
#include "store/ram_tier.h"
#include "store/store.h"

namespace jmo {
namespace {

// The event of a swap from disk: a read, and then a copy to the slot. done() starts the copy once the read has ended,
// so no thread has to wait for that.
class SwapIn final : public Event {
 public:
  SwapIn(Hold hold, Stream& stream, char* slot, size_t bytes)
      : hold_(std::move(hold)), stream_(stream), slot_(slot), bytes_(bytes) {
    start_copy();
  }

  bool done() override { return start_copy() && (!copy_.done || copy_.done->done()); }
  std::string failure() override { return copy_.done ? copy_.done->failure() : hold_->failure; }
  // Only the copy is timed, since that is what takes PCIe from the calls.
  Seconds since(Event&) override { return copy_.done->since(*copy_.begun); }

 private:
  bool start_copy() {
    if (!hold_->over) return false;
    if (!copy_.done && hold_->failure.empty()) copy_ = start_transfer(stream_, slot_, hold_->record, bytes_);
    return true;
  }

  const Hold hold_;
  Stream& stream_;
  char* const slot_;
  const size_t bytes_;
  Transfer copy_;
};

class DiskStore final : public Store {
 public:
  DiskStore(Backend& backend, const Layers& layers, const StoreOptions& options)
      : backend_(backend),
        layers_(layers),
        options_(options),
        cache_(backend, layers, experts_),
        to_device_(backend.new_stream()),
        to_host_(backend.new_stream()) {}

  void add(int expert, const StoredExpert& stored) override {
    for (const PartSource& part : parts_of(stored)) {
      for (const auto& tensor : {{part.weights}, part.bias, part.scales, part.zeros, part.factor}) {
        if (tensor && !tensor->file) throw Error("the disk store takes tensors in files");
      }
    }
    std::lock_guard lock(mutex_);
    experts_[expert] = stored;
  }

  void renumber(Renumbering renumbering) override {
    std::lock_guard lock(mutex_);
    renumbering.apply(experts_);
  }

  bool seal(std::span<const int> records, std::span<const int> kept) override {
    if (kept.size() != records.size()) throw Error("the disk store needs two counts for each size of slot");
    for (size_t size_class = 0; size_class < records.size(); ++size_class) {
      const size_t bytes = round_up(layers_.slot_sizes.bytes[size_class], File::kAlignment);
      RecordHeap& heap = heaps_.of(bytes, layers_.shape);
      heap.seal(records[size_class]);
      std::vector<char*> taken(records[size_class]);
      std::ranges::generate(taken, [&] { return heap.take(); });
      cache_.add_records(size_class, taken, records[size_class] - kept[size_class]);
    }
    tier_.emplace(layers_, cache_, kept);
    return heaps_.pin(backend_);
  }

  std::vector<Mapping> mappings() override { return heaps_.mappings(); }

  void keep(int expert) override {
    const Hold hold = await_record(expert, RecordCache::kManager);
    await_arrival(*hold);
    std::lock_guard lock(mutex_);
    tier_.value().record(expert) = hold;
  }

  Place place(int expert) override {
    std::lock_guard lock(mutex_);
    return tier_ ? tier_->without_slot(expert) : kOnDisk;
  }

  std::unique_ptr<Loan> borrow(int expert, Place place, bool waits) override {
    Hold hold;
    if (place == kOnDisk) {
      hold = waits ? await_record(expert, RecordCache::kCall) : try_read(expert, RecordCache::kCall);
      if (!hold) return nullptr;
    }
    return std::make_unique<DiskLoan>(*this, layers_.kind_of(expert), std::move(hold), address(place));
  }

  // Takes a record for both the incoming and the outgoing expert, or for neither. Swaps that each held one and waited
  // for another could deadlock.
  bool prepare_swap(int incoming, int outgoing) override {
    std::lock_guard lock(mutex_);
    Hold source;
    if (incoming != -1 && !(source = tier_.value().record(incoming))) {
      if (!(source = try_read(incoming, RecordCache::kManager))) return false;
    }
    if (outgoing != -1 && tier_.value().has_room_for(outgoing)) {
      if (!(tier_->record(outgoing) = cache_.blank(layers_.size_class(outgoing)))) return false;
    }
    prepared_ = std::move(source);
    return true;
  }

  Transfer swap_in(int expert, char* slot) override {
    std::lock_guard lock(mutex_);
    const auto swap =
        std::make_shared<SwapIn>(std::move(prepared_), *to_device_, slot, layers_.kind_of(expert).record_bytes());
    return {swap, swap};
  }

  std::shared_ptr<Event> write_back(int expert, const char* slot) override {
    std::lock_guard lock(mutex_);
    const Hold& target = tier_.value().record(expert);
    return target ? start_transfer(*to_host_, target->record, slot, layers_.kind_of(expert).record_bytes()).done
                  : nullptr;
  }

  Memory drop(int expert) override {
    std::lock_guard lock(mutex_);
    return as_memory(tier_.value().with_slot(expert));
  }

  Fetch fetcher() override {
    return [this](int expert) { return cache_.read(expert, RecordCache::kWorkers); };
  }

  void read_ahead(std::span<const int> experts) override { release_uploaded(), cache_.read_ahead(experts); }

  void rank(std::span<const float> scores) override {
    std::lock_guard lock(mutex_);
    tier_.value().rank(scores);
  }

  void revise(Edit& edit, std::vector<Memory>& unmapped) override {
    release_uploaded();
    std::lock_guard lock(mutex_);
    std::vector<Hold> holds;
    tier_.value().revise(edit, holds);
    std::ranges::transform(holds, std::back_inserter(unmapped), as_memory);
  }

  bool stop_reading() override { return cache_.read_ahead({}), cache_.is_quiet(); }

  std::shared_ptr<File> file() override {
    const StoredExpert& first = experts_.at(0);
    return parts_of(first).empty() ? std::get<RecordInFile>(first).file : parts_of(first)[kUp].weights.file;
  }

  uint64_t bytes_read() override { return cache_.bytes_read(); }

 private:
  class DiskLoan final : public Loan {
   public:
    // Without a hold, the record is one that the map names.
    DiskLoan(DiskStore& store, const Kind& kind, Hold hold, const char* mapped)
        : store_(store), kind_(kind), hold_(std::move(hold)), mapped_(mapped) {}

    const char* record() override { return hold_ ? store_.await_arrival(*hold_) : mapped_; }

    void upload(char* slot, Stream& stream, Traffic& traffic, Seconds limit) override {
      const char* const from = record();
      try {
        if (store_.options_.grouped) {
          stream.copy(slot, from, kind_.record_bytes()), ++traffic.copies;
        } else {
          upload_by_tensor(slot, from, stream, traffic, limit);
        }
        if (hold_) store_.hold_until(hold_, stream.record());
      } catch (...) {
        store_.hold_until(hold_, std::make_shared<HostEvent>());  // Never set: a copy may still run.
        throw;
      }
    }

   private:
    void upload_by_tensor(char* slot, const char* from, Stream& stream, Traffic& traffic, Seconds limit) {
      for (int part = store_.layers_.shape.first_part(); part < kParts; ++part) {
        stream.copy(slot + kind_.offset[part], from + kind_.offset[part], kind_.part_bytes(part));
        const uint64_t start = now_ns();
        stream.record()->wait(limit, "an upload");
        ++traffic.copies, ++traffic.waits, traffic.wait_ns += now_ns() - start;
      }
    }

    DiskStore& store_;
    const Kind& kind_;
    const Hold hold_;
    const char* const mapped_;
  };

  static std::span<const PartSource> parts_of(const StoredExpert& stored) {
    const auto* const source = std::get_if<ExpertSource>(&stored);
    return source ? *source : std::span<const PartSource>();
  }

  static Memory as_memory(const Hold& hold) { return hold ? Memory(hold, hold->record) : nullptr; }

  Hold try_read(int expert, RecordCache::Holder holder) { return release_uploaded(), cache_.read(expert, holder); }

  Hold await_record(int expert, RecordCache::Holder holder) {
    Hold hold;
    if (!poll_until(options_.timeout, [&] { return bool(hold = try_read(expert, holder)); }))
      throw Error("no record for reads from disk came free in ", options_.timeout.count(), " s");
    return hold;
  }

  const char* await_arrival(const Arrival& arrival) const {
    if (!poll_until(options_.timeout, [&] { return arrival.over.load(); }))
      throw Error("a read from disk did not finish in ", options_.timeout.count(), " s");
    if (!arrival.failure.empty()) throw Error("", arrival.failure);
    return arrival.record;
  }

  void hold_until(Hold hold, std::shared_ptr<Event> uploaded) {
    std::lock_guard lock(uploads_mutex_);
    uploads_.emplace_back(std::move(hold), std::move(uploaded));
  }

  // Hosted calls upload on one stream, so their copies end in order.
  void release_uploaded() {
    std::lock_guard lock(uploads_mutex_);
    while (!uploads_.empty() && uploads_.front().second->done()) uploads_.pop_front();
  }

  // Members are destroyed from the bottom up: the holds before their cache, and its threads before what they use.
  Backend& backend_;
  const Layers& layers_;
  const StoreOptions options_;
  std::unordered_map<int, StoredExpert> experts_;
  RecordHeaps heaps_;
  RecordCache cache_;
  std::mutex mutex_;  // The workers take neither this nor the next.
  std::mutex uploads_mutex_;
  std::optional<RamTier> tier_;  // once sealed
  Hold prepared_;
  std::deque<std::pair<Hold, std::shared_ptr<Event>>> uploads_;
  const std::unique_ptr<Stream> to_device_, to_host_;
};

}  // namespace

std::unique_ptr<Store> make_disk_store(Backend& backend, const Layers& layers, const StoreOptions& options) {
  return std::make_unique<DiskStore>(backend, layers, options);
}

}  // namespace jmo
