// The store for host="disk": experts stay in their files, and pass through pinned entries that double as a cache.
#include <list>
#include <numeric>
#include <unordered_map>

#include "store/memory.h"
#include "store/store.h"

namespace jmo {
namespace {

constexpr int kReadsInFlight = 8;

// Three staging buffers. An entry is reused only when no loan holds it and no read is writing to it.
struct Entry {
  char* buffer[kParts] = {};
  const char* ready[kParts] = {};  // null until the part has arrived
  int expert = -1, loans = 0, reads = 0;
  std::string failure;
};

class DiskStore final : public Store {
 public:
  DiskStore(Backend& backend, const Layers& layers, const StoreOptions& options)
      : backend_(backend), layers_(layers), options_(options), stream_(backend.new_stream()) {}

  void add(int expert, const ExpertSource& source) override {
    for (const PartSource& part : source) {
      for (const auto& tensor : {{part.weights}, part.bias, part.scales, part.zeros, part.factor}) {
        if (tensor && !tensor->file) throw Error("the disk store takes tensors in files");
      }
    }
    std::lock_guard lock(mutex_);
    sources_[expert] = source;
  }

  void renumber(Renumbering renumbering) override {
    std::lock_guard lock(mutex_);
    renumbering.apply(sources_);
  }

  bool seal(std::span<const int> counts) override {
    const int records = std::reduce(counts.begin(), counts.end());
    size_t start[kParts + 1] = {};
    for (int part = 0; part < kParts; ++part) {
      size_t largest = 0;
      for (const Kind& kind : layers_.kinds) largest = std::max(largest, kind.part_bytes(part));
      start[part + 1] = start[part] + round_up(largest, File::kAlignment) + 2 * File::kAlignment;
    }
    const size_t bytes = records * start[kParts];
    pages_ = map_pages(bytes);
    for (int i = 0; i < records; ++i) {
      Entry& entry = entries_.emplace_back();
      for (int part = 0; part < kParts; ++part) entry.buffer[part] = pages_.get() + i * start[kParts] + start[part];
    }
    pin_ = backend_.pin(pages_.get(), bytes);
    return pin_ != nullptr;
  }

  Place place(int) override { return kOnDisk; }

  std::unique_ptr<Loan> borrow(int expert, Place) override {
    const Kind& kind = layers_.kind_of(expert);
    std::unique_lock lock(mutex_);
    Entries::iterator entry;
    if (!changed_.wait_for(lock, options_.timeout, [&] { return (entry = find_entry(expert)) != entries_.end(); })) {
      throw Error("no staging for reads from disk came free in ", options_.timeout.count(), " s");
    }
    ++entry->loans;
    assign(entry, expert);
    bool grouped = options_.grouped;
    for (int part = layers_.shape.first_part(); part < kParts; ++part) {
      grouped &= sources_.at(expert)[part].verbatim(layers_.shape, kind, part);
    }
    return std::make_unique<EntryLoan>(*this, *entry, kind, grouped);
  }

  Transfer swap_in(int expert, char* slot) override {
    const auto begun = std::make_shared<HostEvent>(), done = std::make_shared<HostEvent>();
    movers_.push([=, this] {
      begun->set();
      try {
        Traffic uncounted;
        // Giving up here would free a slot that is still being written. Whoever waits for `done` has the limit.
        borrow(expert, kOnDisk)->upload(slot, *stream_, uncounted, Seconds::max());
        done->set();
      } catch (const std::exception& error) {
        done->set(error.what());
      }
    });
    return {begun, done};
  }

  std::shared_ptr<Event> write_back(int, const char*) override { return nullptr; }
  Memory drop(int) override { return nullptr; }
  uint64_t bytes_read() override { return bytes_read_; }

  std::vector<int> cached() override {
    std::lock_guard lock(mutex_);
    std::vector<int> experts;
    for (const auto& [expert, entry] : cached_) experts.push_back(expert);
    return experts;
  }

 private:
  using Entries = std::list<Entry>;

  class EntryLoan final : public Loan {
   public:
    EntryLoan(DiskStore& store, Entry& entry, const Kind& kind, bool grouped)
        : store_(store), entry_(entry), kind_(kind), grouped_(grouped) {}

    ~EntryLoan() override {
      std::lock_guard lock(store_.mutex_);
      --entry_.loans;
      store_.changed_.notify_all();
    }

    const char* part(int part) override {
      std::unique_lock lock(store_.mutex_);
      const auto over = [&] { return entry_.ready[part] || !entry_.failure.empty(); };
      if (!store_.changed_.wait_for(lock, store_.options_.timeout, over)) {
        throw Error("a read from disk did not finish in ", store_.options_.timeout.count(), " s");
      }
      if (!entry_.ready[part]) throw Error("", entry_.failure);
      return entry_.ready[part];
    }

    // The entry can be reused once the loan ends, so its copies must be over by then.
    void upload(char* slot, Stream& stream, Traffic& traffic, Seconds limit) override {
      for (int p = store_.layers_.shape.first_part(); p < kParts; ++p) {
        try {
          stream.copy(slot + kind_.offset[p], part(p), kind_.part_bytes(p));
        } catch (const Error&) {
          drain(stream, traffic, limit);
          throw;
        }
        ++traffic.copies;
        if (!grouped_ || p == kDown) drain(stream, traffic, limit);
      }
    }

   private:
    void drain(Stream& stream, Traffic& traffic, Seconds limit) {
      const uint64_t start = now_ns();
      stream.record()->wait(limit, "an upload");
      ++traffic.waits, traffic.wait_ns += now_ns() - start;
    }

    DiskStore& store_;
    Entry& entry_;
    const Kind& kind_;
    const bool grouped_;
  };

  // The expert's own entry, or else the one that has been unused for longest.
  Entries::iterator find_entry(int expert) {
    if (const auto found = cached_.find(expert); found != cached_.end()) return found->second;
    return std::find_if(entries_.begin(), entries_.end(), [](const Entry& e) { return !e.loans && !e.reads; });
  }

  // Marks the entry as just used, and starts to read the expert unless it is there. The caller holds the mutex.
  void assign(Entries::iterator entry, int expert) {
    entries_.splice(entries_.end(), entries_, entry);
    if (entry->expert == expert) return;
    const Kind& kind = layers_.kind_of(expert);
    const ExpertSource& source = sources_.at(expert);
    cached_.erase(entry->expert);
    cached_[expert] = entry;
    entry->expert = expert, entry->reads = kParts, entry->failure.clear();
    for (int part = 0; part < kParts; ++part) {
      entry->ready[part] = nullptr;
      readers_.push([this, entry, part, &kind, &source] { read(*entry, kind, part, source[part]); });
    }
  }

  void read(Entry& entry, const Kind& kind, int part, const PartSource& source) {
    char* start = entry.buffer[part];
    std::string failure;
    try {
      if (source.verbatim(layers_.shape, kind, part)) {
        start = source.weights.file->read_direct(start, source.weights.start, kind.part_bytes(part));
      } else {
        source.pack(layers_.shape, kind, part, start);
      }
      bytes_read_ += kind.part_bytes(part);
    } catch (const std::exception& error) {
      failure = error.what();
    }
    std::lock_guard lock(mutex_);
    if (failure.empty()) {
      entry.ready[part] = start;
    } else {
      cached_.erase(entry.expert);  // The next loan reads it afresh.
      entry.expert = -1, entry.failure = failure;
    }
    --entry.reads;
    changed_.notify_all();
  }

  Backend& backend_;
  const Layers& layers_;
  const StoreOptions options_;
  Memory pages_, pin_;
  std::atomic<uint64_t> bytes_read_ = 0;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::unordered_map<int, ExpertSource> sources_;
  Entries entries_;  // least recently used first
  std::unordered_map<int, Entries::iterator> cached_;
  std::unique_ptr<Stream> stream_;
  JobQueue readers_{kReadsInFlight};
  JobQueue movers_{2};  // last, so that it stops while all that its jobs use is still there
};

}  // namespace

std::unique_ptr<Store> make_disk_store(Backend& backend, const Layers& layers, const StoreOptions& options) {
  return std::make_unique<DiskStore>(backend, layers, options);
}

}  // namespace jmo
