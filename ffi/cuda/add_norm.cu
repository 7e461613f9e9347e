#include "cuda/add_norm.cuh"

namespace jmo {
namespace {

constexpr int kMostWarps = 32;

// One block to a row.
__global__ void __launch_bounds__(32 * kMostWarps) add_norm(const __grid_constant__ AddNorm norm) {
  release_next();
  NormedRow row(norm, threadIdx.y);
  await_previous();
  row.compute(blockIdx.x, true);
}

}  // namespace

void launch_add_norm(const AddNorm& norm, Queue queue) {
  const int warps = (norm.columns + kCellColumns - 1) / kCellColumns;
  if (warps > kMostWarps || norm.columns % 4)
    throw Error("the norm's kernel takes no row of ", norm.columns, " columns");
  Launch{dim3(norm.rows), dim3(32, warps), queue}(add_norm, norm);
}

}  // namespace jmo
