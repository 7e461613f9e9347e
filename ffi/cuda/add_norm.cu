// A residual addition and the RMS norm after it. A block takes one row, and a warp 256 of its columns. The norms'
// scales are loaded before the wait for the previous kernel.
#include "cuda/add_norm.cuh"

namespace jmo {
namespace {

constexpr int kMostWarps = 32;

// The usual case: an AddNorm that is_pre_norm().
__global__ void __launch_bounds__(32 * kMostWarps) add_norm(const __grid_constant__ AddNorm norm) {
  release_next();
  NormedRow row(norm, threadIdx.y);
  await_previous();
  row.compute(blockIdx.x, true);
}

// Every other AddNorm: with norms of the terms or a scalar, or with no norm of the total.
__global__ void __launch_bounds__(32 * kMostWarps) add_normed_terms(const __grid_constant__ AddNorm a) {
  release_next();
  const OwnColumns own(a.columns, threadIdx.x / 32);
  const size_t start = size_t(blockIdx.x) * a.columns;
  const auto read = [&](DType dtype, const void* array, size_t at, float (&to)[8]) {
    if (array) own.read(dtype, array, at, to);
  };
  float wide_scale[8] = {}, narrow_scale[8] = {}, terms_scale[8] = {}, total_scale[8] = {};
  read(a.dtype, a.of_wide.scale, 0, wide_scale), read(a.dtype, a.of_narrow.scale, 0, narrow_scale);
  read(a.dtype, a.of_terms.scale, 0, terms_scale), read(a.dtype, a.of_total.scale, 0, total_scale);
  const float scalar = a.scalar ? *a.scalar : 1;
  await_previous();

  float x[8], value[8] = {}, narrow[8] = {};
  own.read(DType::kFloat32, a.x, start, x);
  read(DType::kFloat32, a.wide, start, value), read(a.dtype, a.narrow, start, narrow);
  if (a.of_wide.scale || a.of_narrow.scale) {
    float squares[] = {own.squares(value), own.squares(narrow)};
    block_sums(squares);
    if (a.of_wide.scale) own.normalize(a.of_wide, wide_scale, squares[0], value);
    if (a.of_narrow.scale) own.normalize(a.of_narrow, narrow_scale, squares[1], narrow);
  }
  const auto normalize = [&](const Norm& norm, const float (&scale)[8]) {
    float squares[] = {own.squares(value)};
    block_sums(squares);
    own.normalize(norm, scale, squares[0], value);
  };
#pragma unroll
  for (int i = 0; i < 8; ++i) value[i] += narrow[i];
  if (a.of_terms.scale) normalize(a.of_terms, terms_scale);
#pragma unroll
  for (int i = 0; i < 8; ++i) value[i] = (x[i] + a.factor * value[i]) * scalar;
  if (a.total) own.store(DType::kFloat32, a.total, start, value);
  if (!a.normed) return;
  if (a.of_total.scale) normalize(a.of_total, total_scale);
  own.store(a.normed_dtype, a.normed, start, value);
}

}  // namespace

void launch_add_norm(const AddNorm& norm, Queue queue) {
  const int warps = (norm.columns + kCellColumns - 1) / kCellColumns;
  if (warps > kMostWarps || norm.columns % 4)
    throw Error("the norm's kernel takes no row of ", norm.columns, " columns");
  if (!norm.is_pre_norm()) return Launch{dim3(norm.rows), dim3(32 * warps), queue}(add_normed_terms, norm);
  Launch{dim3(norm.rows), dim3(32, warps), queue}(add_norm, norm);
}

}  // namespace jmo
