#include "store/record_cache.h"

#include <pthread.h>

namespace jmo {
namespace {

constexpr size_t kReaders = 16;
constexpr int kMostForWorkers = 8, kMostForCalls = 16;  // records reserved from the later holders

}  // namespace

RecordCache::RecordCache(Backend& backend, const Layers& layers, const std::unordered_map<int, StoredExpert>& experts)
    : backend_(backend), layers_(layers), experts_(experts) {
  for (size_t i = 0; i < kReaders; ++i) threads_.emplace_back([this] { serve(); });
}

RecordCache::~RecordCache() {
  {
    std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  changed_.notify_all();
  for (std::thread& thread : threads_) thread.join();
}

void RecordCache::add_records(int size_class, std::span<char* const> records, int passing) {
  if (passing < kFewestPassing) throw Error("reads from disk need ", kFewestPassing, " records of each size");
  std::lock_guard lock(mutex_);
  SizeClass& own = classes_[size_class];
  for (char* const start : records) {
    Record& record = own.idle.emplace_back();
    record.record = start, record.size_class = size_class;
  }
  own.most[kWorkers] = records.size();
  own.most[kCall] = own.most[kWorkers] - std::min(passing / kFewestPassing, kMostForWorkers);
  own.most[kManager] = own.most[kCall] - std::min(passing / kFewestPassing, kMostForCalls);
}

Hold RecordCache::read(int expert, Holder holder) {
  std::lock_guard lock(mutex_);
  Records& idle = classes_[layers_.size_class(expert)].idle;
  const auto found = named_.find(expert);
  if (found == named_.end() && idle.empty()) return nullptr;
  const Records::iterator record = found == named_.end() ? idle.begin() : found->second;
  if (!may_hold(*record, holder)) return nullptr;
  if (found == named_.end()) start_read(record, expert);
  record->urgency = std::min(record->urgency, holder);
  return hold(record, holder);
}

Hold RecordCache::find(int expert) {
  std::lock_guard lock(mutex_);
  const auto found = named_.find(expert);
  if (found == named_.end() || !found->second->over || !may_hold(*found->second, kManager)) return nullptr;
  return hold(found->second, kManager);
}

Hold RecordCache::blank(int size_class) {
  std::lock_guard lock(mutex_);
  Records& idle = classes_[size_class].idle;
  if (idle.empty() || !may_hold(idle.front(), kManager)) return nullptr;
  unname(idle.front());
  idle.front().failure.clear(), idle.front().over = true;
  return hold(idle.begin(), kManager);
}

void RecordCache::forget(int expert) {
  std::lock_guard lock(mutex_);
  const auto found = named_.find(expert);
  if (found == named_.end()) return;
  const Records::iterator record = found->second;
  unname(*record);
  Records& idle = classes_[record->size_class].idle;
  if (!record->holds[kWorkers]) idle.splice(idle.begin(), idle, record);
}

std::vector<int> RecordCache::idle_experts(int size_class) {
  std::lock_guard lock(mutex_);
  std::vector<int> experts;
  for (const Record& record : classes_[size_class].idle) {
    if (record.expert != -1) experts.push_back(record.expert);
  }
  return experts;
}

void RecordCache::read_ahead(std::span<const int> experts) {
  std::lock_guard lock(mutex_);
  ahead_.clear();
  if (experts.empty()) return;
  // No more are listed than there are idle records, or the last would evict the first again.
  Records& idle = classes_[layers_.size_class(experts[0])].idle;
  for (const int expert : experts.first(std::min(experts.size(), idle.size()))) {
    if (const auto found = named_.find(expert); found == named_.end()) {
      ahead_.push_back(expert);
    } else if (!found->second->holds[kWorkers]) {
      idle.splice(idle.end(), idle, found->second);
    }
  }
  start_ahead();
}

bool RecordCache::is_quiet() {
  std::lock_guard lock(mutex_);
  return reading_.empty() && ahead_.empty();
}

bool RecordCache::may_hold(const Record& record, Holder holder) const {
  const SizeClass& own = classes_[record.size_class];
  for (int level = kWorkers; level <= holder; ++level) {
    if (!record.holds[level] && own.held[level] == own.most[level]) return false;
  }
  return true;
}

void RecordCache::count_hold(Records::iterator record, Holder holder, int change) {
  SizeClass& own = classes_[record->size_class];
  if (!record->holds[kWorkers]) own.busy.splice(own.busy.end(), own.idle, record);
  for (int level = kWorkers; level <= holder; ++level) {
    int& holds = record->holds[level];
    own.held[level] += (holds + change > 0) - (holds > 0);
    holds += change;
  }
  if (!record->holds[kWorkers])
    own.idle.splice(record->expert == -1 ? own.idle.begin() : own.idle.end(), own.busy, record);
}

Hold RecordCache::hold(Records::iterator record, Holder holder) {
  count_hold(record, holder, 1);
  return Hold(&*record, [=, this](const Arrival*) {
    std::lock_guard lock(mutex_);
    count_hold(record, holder, -1);
  });
}

void RecordCache::start_read(Records::iterator record, int expert) {
  record->source = &experts_.at(expert), record->kind = &layers_.kind_of(expert);
  record->pieces = cut_into_pieces(layers_.shape, *record->kind, *record->source);
  record->taken = record->finished = 0, record->urgency = kHolders;
  record->failure.clear(), record->over = false;
  unname(*record);
  named_[record->expert = expert] = record;
  count_hold(record, kWorkers, 1);
  reading_.push_back(record);
  changed_.notify_all();
}

void RecordCache::unname(Record& record) { named_.erase(std::exchange(record.expert, -1)); }

std::optional<RecordCache::Records::iterator> RecordCache::most_urgent() {
  std::optional<Records::iterator> best;
  for (const Records::iterator record : reading_) {
    if (record->taken < record->pieces.size() && (!best || record->urgency < (*best)->urgency)) best = record;
  }
  return best;
}

// Starts prefetches, but only while few pieces are being read: a read that a call needs would share the disk with them.
void RecordCache::start_ahead() {
  for (; !ahead_.empty(); ahead_.pop_front()) {
    size_t pieces = 0;
    for (const Records::iterator record : reading_)
      pieces += record->urgency < kHolders ? kReaders : record->pieces.size() - record->finished;
    if (pieces >= kReaders / 2) return;
    Records& idle = classes_[layers_.size_class(ahead_.front())].idle;
    if (!idle.empty() && !named_.contains(ahead_.front())) start_read(idle.begin(), ahead_.front());
  }
}

void RecordCache::serve() {
#ifdef __linux__
  pthread_setname_np(pthread_self(), "moe-reader");
#endif
  PieceReader reader(backend_);
  std::unique_lock lock(mutex_);
  for (std::optional<Records::iterator> next;;) {
    changed_.wait(lock, [&] { return stopping_ || (next = most_urgent()); });
    if (stopping_) return;
    Record& record = **next;
    const ReadPiece piece = record.pieces[record.taken++];
    lock.unlock();
    std::string failure;
    try {
      reader.read(layers_.shape, *record.kind, *record.source, piece, record.record);
    } catch (const std::exception& error) {
      failure = error.what();
    }
    lock.lock();
    if (!failure.empty()) {
      unname(record);  // The next holder reads it afresh.
      record.failure = failure, has_failed_ = true;
    }
    if (++record.finished == record.pieces.size()) {
      bytes_read_ += record.kind->record_bytes();
      record.over = true;
      std::erase(reading_, *next);
      count_hold(*next, kWorkers, -1);
    }
    start_ahead();
  }
}

}  // namespace jmo
