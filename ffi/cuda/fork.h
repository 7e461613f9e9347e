// A second branch in a CUDA graph, for cards on which a kernel cannot start while the one before it runs.
//
// Later cards do better without it, since the kernel that joins two branches cannot start early.
#pragma once

#include "cuda/device.h"

namespace jmo {

class Fork {
 public:
  explicit Fork(cudaStream_t stream) : stream_(stream) {}

  // The branch may start once all that the stream has now has ended. Outside a graph this does nothing.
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
