// What a model needs of a device besides its experts: the CPU workers, the addresses of its dense weights, and its
// n-gram tables.
#pragma once

#include <mutex>
#include <vector>

#include "store/backend.h"
#include "store/ngram_lookup.h"
#include "workers/workers.h"

namespace jmo {

class Runtime {
 public:
  // An empty `tier` takes the best CPU kernels.
  Runtime(std::shared_ptr<Backend> backend, int threads, const std::string& tier, Seconds timeout)
      : backend_(std::move(backend)), workers_(backend_->kernels(tier), threads, backend_->is_gpu(), timeout) {}

  const std::shared_ptr<Backend>& backend() const { return backend_; }
  Workers& workers() { return workers_; }

  // Returns the index by which kernels find the weight. The caller keeps it in place.
  int add_weight(const void* weight) {
    std::lock_guard lock(mutex_);
    weights_.push_back(weight);
    return weights_.size() - 1;
  }

  // Returns the index by which operations find the table, or none if a GPU is refused the pinned memory to reach it.
  std::optional<int> add_table(const NgramTable& table) {
    auto lookup = std::make_unique<NgramLookup>(table, *backend_);
    if (backend_->is_gpu() && !lookup->mailbox_for_device()) return std::nullopt;
    std::lock_guard lock(mutex_);
    lookups_.push_back(std::move(lookup));
    std::vector<Errand*> errands;
    for (const auto& own : lookups_) errands.push_back(own.get());
    if (backend_->is_gpu()) workers_.watch_errands(std::move(errands));
    return lookups_.size() - 1;
  }

  // Programs that hold an index must not run again.
  void forget_weights() {
    std::lock_guard lock(mutex_);
    weights_.clear();
    workers_.watch_errands({});
    lookups_.clear();
  }

  const void* weight(int index) {
    std::lock_guard lock(mutex_);
    if (index < 0 || size_t(index) >= weights_.size()) throw Error("the runtime lists no dense weight ", index);
    return weights_[index];
  }

  const NgramLookup& lookup(int index) {
    std::lock_guard lock(mutex_);
    if (index < 0 || size_t(index) >= lookups_.size()) throw Error("the runtime lists no n-gram table ", index);
    return *lookups_[index];
  }

 private:
  const std::shared_ptr<Backend> backend_;
  std::vector<std::unique_ptr<NgramLookup>> lookups_;  // before the workers, which so stop first
  Workers workers_;
  std::mutex mutex_;
  std::vector<const void*> weights_;
};

}  // namespace jmo
