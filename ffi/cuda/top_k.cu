// Routing in a kernel of its own, with one warp for each row. A captured call routes in its first kernel instead.
#include "cuda/top_k.cuh"

namespace jmo {
namespace {

template <class Router>
__global__ void top_k(const __grid_constant__ TopK top) {
  release_next();
  await_previous();
  Router{}(top, blockIdx.x).write(top, blockIdx.x);
}

}  // namespace

void launch_top_k(const TopK& top, Queue queue) {
  with_router(top, [&](auto router) { Launch{dim3(top.rows), 32, queue}(top_k<decltype(router)>, top); });
}

}  // namespace jmo
