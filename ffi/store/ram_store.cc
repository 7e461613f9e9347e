// The store for host="all" and host="offloaded": whole records in pinned RAM.
#include <map>
#include <unordered_map>

#include "store/memory.h"
#include "store/store.h"

namespace jmo {
namespace {

class RecordLoan final : public Loan {
 public:
  RecordLoan(const Kind& kind, const char* record) : kind_(kind), record_(record) {}

  const char* record() override { return record_; }

  void upload(char* slot, Stream& stream, Traffic& traffic, Seconds) override {
    stream.copy(slot, record_, kind_.record_bytes());
    ++traffic.copies;
  }

 private:
  const Kind kind_;
  const char* record_;
};

class RamStore final : public Store {
 public:
  RamStore(Backend& backend, const Layers& layers, const StoreOptions& options)
      : backend_(backend),
        layers_(layers),
        keeps_all_(options.host == Host::kAll),
        to_device_(backend.new_stream()),
        to_host_(backend.new_stream()) {}

  void add(int expert, const StoredExpert& stored) override {
    pack_record(layers_.shape, layers_.kind_of(expert), std::get<ExpertSource>(stored), new_record(expert));
  }

  void renumber(Renumbering renumbering) override {
    std::lock_guard lock(mutex_);
    renumbering.apply(records_);
  }

  bool seal(std::span<const int> records, std::span<const int>) override {
    std::map<size_t, int> spare;
    for (size_t size_class = 0; size_class < records.size(); ++size_class) {
      const size_t bytes = layers_.slot_sizes.bytes[size_class];
      if (records[size_class]) heaps_.of(bytes, layers_.shape), spare[bytes] = records[size_class];
    }
    for (auto& [bytes, heap] : heaps_.heaps) heap.seal(spare[bytes]);
    return heaps_.pin(backend_);
  }

  std::vector<Mapping> mappings() override { return heaps_.mappings(); }

  Place place(int expert) override {
    std::lock_guard lock(mutex_);
    return in_store(records_.at(expert).get());
  }

  std::unique_ptr<Loan> borrow(int expert, Place place, bool) override {
    return std::make_unique<RecordLoan>(layers_.kind_of(expert), address(place));
  }

  Transfer swap_in(int expert, char* slot) override { return copy(*to_device_, expert, slot, address(place(expert))); }

  std::shared_ptr<Event> write_back(int expert, const char* slot) override {
    return keeps_all_ ? nullptr : copy(*to_host_, expert, new_record(expert), slot).done;
  }

  Memory drop(int expert) override {
    if (keeps_all_) return nullptr;
    std::lock_guard lock(mutex_);
    auto node = records_.extract(expert);
    return node ? std::move(node.mapped()) : nullptr;
  }

 private:
  char* new_record(int expert) {
    // Without duplicates, an expert may take the record that any other of its size class has left.
    const size_t bytes =
        keeps_all_ ? layers_.kind_of(expert).record_bytes() : layers_.slot_sizes.bytes[layers_.size_class(expert)];
    std::lock_guard lock(mutex_);
    RecordHeap& heap = heaps_.of(bytes, layers_.shape);
    return (records_[expert] = Memory(heap.take(), [&heap](char* start) { heap.give_back(start); })).get();
  }

  Transfer copy(Stream& stream, int expert, char* to, const char* from) {
    return start_transfer(stream, to, from, layers_.kind_of(expert).record_bytes());
  }

  Backend& backend_;
  const Layers& layers_;
  const bool keeps_all_;
  RecordHeaps heaps_;
  std::mutex mutex_;
  std::unordered_map<int, Memory> records_;
  std::unique_ptr<Stream> to_device_, to_host_;
};

}  // namespace

std::unique_ptr<Store> make_ram_store(Backend& backend, const Layers& layers, const StoreOptions& options) {
  return std::make_unique<RamStore>(backend, layers, options);
}

}  // namespace jmo
