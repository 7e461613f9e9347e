// The store for host="all" and host="offloaded": whole records in pinned RAM.
#include <unordered_map>

#include "core/memory.h"
#include "core/store.h"

namespace jmo {
namespace {

class RecordLoan final : public Loan {
 public:
  RecordLoan(const Shape& shape, const char* record) : shape_(shape), record_(record) {}

  const char* part(int part) override { return record_ + shape_.part_offset(part); }

  void upload(char* slot, Stream& stream, Traffic& traffic, Seconds) override {
    stream.copy(slot, record_, shape_.record_bytes());
    ++traffic.copies;
  }

 private:
  const Shape& shape_;
  const char* record_;
};

class RamStore final : public Store {
 public:
  RamStore(Backend& backend, const Shape& shape, const StoreOptions& options)
      : backend_(backend),
        shape_(shape),
        keeps_all_(options.host == Host::kAll),
        heap_(shape.record_bytes(), (shape.experts + 3) / 4),
        to_device_(backend.new_stream()),
        to_host_(backend.new_stream()) {}

  void add(int expert, const ExpertSource& source) override { pack_record(shape_, source, new_record(expert)); }

  bool seal(int records) override { return heap_.seal(backend_, records); }

  std::vector<Mapping> mappings() override { return heap_.mappings(); }

  Place place(int expert) override {
    std::lock_guard lock(mutex_);
    return in_store(records_.at(expert).get());
  }

  std::unique_ptr<Loan> borrow(int, Place place) override {
    return std::make_unique<RecordLoan>(shape_, address(place));
  }

  Transfer swap_in(int expert, char* slot) override { return copy(*to_device_, slot, address(place(expert))); }

  std::shared_ptr<Event> write_back(int expert, const char* slot) override {
    return keeps_all_ ? nullptr : copy(*to_host_, new_record(expert), slot).done;
  }

  Memory drop(int expert) override {
    if (keeps_all_) return nullptr;
    std::lock_guard lock(mutex_);
    auto node = records_.extract(expert);
    return node ? std::move(node.mapped()) : nullptr;
  }

 private:
  char* new_record(int expert) {
    Memory record(heap_.take(), [this](char* start) { heap_.give_back(start); });
    std::lock_guard lock(mutex_);
    return (records_[expert] = std::move(record)).get();
  }

  Transfer copy(Stream& stream, char* to, const char* from) {
    Transfer transfer{stream.record(), nullptr};
    try {
      stream.copy(to, from, shape_.record_bytes());
    } catch (const Error& error) {
      const auto failed = std::make_shared<HostEvent>();
      failed->set(error.what());
      return {failed, failed};
    }
    // If this throws, nobody can tell when the copy ends, so the pool fails and the target is never reused.
    transfer.done = stream.record();
    return transfer;
  }

  Backend& backend_;
  const Shape shape_;
  const bool keeps_all_;
  RecordHeap heap_;
  std::mutex mutex_;
  std::unordered_map<int, Memory> records_;
  std::unique_ptr<Stream> to_device_, to_host_;
};

}  // namespace

std::unique_ptr<Store> make_ram_store(Backend& backend, const Shape& shape, const StoreOptions& options) {
  return std::make_unique<RamStore>(backend, shape, options);
}

}  // namespace jmo
