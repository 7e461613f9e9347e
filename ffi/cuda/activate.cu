// The activation of a dense MLP. blockIdx.x is the row, and a thread takes one column.
#include "cuda/dense.h"

namespace jmo {
namespace {

constexpr int kThreads = 256;

__global__ void activate(const __grid_constant__ Activate s) {
  release_next();
  await_previous();
  s.compute(blockIdx.x, blockIdx.y * kThreads + threadIdx.x);
}

}  // namespace

void launch_activate(const Activate& s, Queue queue) {
  Launch{dim3(s.rows, (s.width + kThreads - 1) / kThreads), kThreads, queue}(activate, s);
}

}  // namespace jmo
