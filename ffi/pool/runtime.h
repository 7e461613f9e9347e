// What a model needs of a device besides its experts: the CPU workers, and the addresses of its dense weights.
#pragma once

#include <mutex>
#include <vector>

#include "store/backend.h"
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

  // Programs that hold an index must not run again.
  void forget_weights() {
    std::lock_guard lock(mutex_);
    weights_.clear();
  }

  const void* weight(int index) {
    std::lock_guard lock(mutex_);
    if (index < 0 || size_t(index) >= weights_.size()) throw Error("the runtime lists no dense weight ", index);
    return weights_[index];
  }

 private:
  const std::shared_ptr<Backend> backend_;
  Workers workers_;
  std::mutex mutex_;
  std::vector<const void*> weights_;
};

}  // namespace jmo
