// A second branch in a CUDA graph. It lets a shared expert run beside the routed ones on cards before Hopper, where a
// kernel cannot start early.
//
// Later cards do better without it, since the kernel that joins two branches cannot start early.
#pragma once

#include "cuda/device.h"

namespace jmo {

class Fork {
 public:
  explicit Fork(cudaStream_t stream) : stream_(stream) {}

  // Sets the fork: the branch depends on all that is queued on the stream so far. Outside a graph capture this does
  // nothing.
  void mark();

  // Calls `launch(queue)` for the branch if there is a mark, and otherwise for `next`. Later kernels wait for both.
  template <class Launch>
  void run(Queue next, Launch launch) {
    if (!side_) return launch(next);
    launch(Queue(side_));
    join();
  }

 private:
  void join();

  const cudaStream_t stream_;
  cudaStream_t side_ = nullptr;
};

}  // namespace jmo
