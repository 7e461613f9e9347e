// How a warp holds 256 activations, in the layout that the integer mma needs. A quad is four consecutive columns. Each
// four lanes have a block of 32 columns, and each of those lanes has one quad in either half of the block.
#pragma once

#include "cuda/mma.cuh"
#include "cuda/warp.cuh"
#include "formats/int8_activations.h"

namespace jmo {

constexpr int kQuadDistance = kBlockColumns / 2;

// This thread's first column among the 256. Its second quad lies kQuadDistance further on.
__device__ __forceinline__ int own_column() { return lane() / 4 * kBlockColumns + lane() % 4 * 4; }

// Where in x this thread reads for a span of 256 columns. Past the end its values are dropped, so any will do.
__device__ __forceinline__ int column_in_span(int span, int columns) {
  const int column = span * kCellColumns + own_column();
  return column < columns ? column : 0;
}

__device__ __forceinline__ void widen(DType dtype, const uint32_t (&pair)[4], float (&to)[8]) {
  if (dtype == DType::kFloat16) {
#pragma unroll
    for (int i = 0; i < 8; ++i) to[i] = from_float16(pair[i / 2] >> i % 2 * 16);
  } else {
#pragma unroll
    for (int i = 0; i < 8; ++i) to[i] = from_bits(i % 2 ? pair[i / 2] & 0xffff0000 : pair[i / 2] << 16);
  }
}

// Reads the quad at `at` and the one `distance` further on, as floats.
template <class Index>
__device__ __forceinline__ void read_quads(DType dtype, const void* array, Index at, float (&to)[8],
                                           int distance = kQuadDistance) {
  if (dtype == DType::kFloat32) {
    const float* const first = static_cast<const float*>(array) + at;
    const Several<float, 4> quad[2] = {load<Several<float, 4>>(first), load<Several<float, 4>>(first + distance)};
#pragma unroll
    for (int i = 0; i < 8; ++i) to[i] = quad[i / 4].at[i % 4];
    return;
  }
  const uint16_t* const first = static_cast<const uint16_t*>(array) + at;
  const uint2 low = load<uint2>(first), high = load<uint2>(first + distance);
  widen(dtype, {low.x, low.y, high.x, high.y}, to);
}

__device__ __forceinline__ uint32_t narrow(DType dtype, const float* pair) {
  return dtype == DType::kFloat16 ? pack<DType::kFloat16>(pair[0], pair[1]) : pack<DType::kBFloat16>(pair[0], pair[1]);
}

__device__ __forceinline__ void round_quads(DType dtype, float (&value)[8]) {
  if (dtype == DType::kFloat32) return;
  widen(dtype, {narrow(dtype, value), narrow(dtype, value + 2), narrow(dtype, value + 4), narrow(dtype, value + 6)},
        value);
}

__device__ __forceinline__ void write_quad(DType dtype, void* array, size_t at, const float* quad) {
  if (dtype == DType::kFloat32) {
    static_cast<float4*>(array)[at / 4] = {quad[0], quad[1], quad[2], quad[3]};
  } else {
    static_cast<uint2*>(array)[at / 4] = {narrow(dtype, quad), narrow(dtype, quad + 2)};
  }
}

}  // namespace jmo
