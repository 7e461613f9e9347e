// Arithmetic that gives the same bits on the GPU and on every CPU tier.
//
// A dot product keeps kSums running sums in float32: element k goes to sum k % kSums by one fused multiply-add. The
// sums are then folded in halves: sum i takes sum i + 32, then sum i + 16, down to sum i + 1. Denormals are kept, and
// every source file is compiled without contraction, so the only fused operations are those written as fmaf.
#pragma once

#include <math.h>
#include <string.h>

#include <cstdint>
#include <type_traits>

#include "base/portable.h"

#ifdef __CUDACC__
#include <cuda_fp16.h>
#endif

namespace jmo {

constexpr int kSums = 64;

JMO_SHARED constexpr int64_t round_up(int64_t n, int64_t step) { return (n + step - 1) / step * step; }

// Bytes are only ever copied.
enum class DType : int { kFloat32, kBFloat16, kFloat16, kByte };

JMO_SHARED constexpr int size_of(DType dtype) { return dtype == DType::kFloat32 ? 4 : dtype == DType::kByte ? 1 : 2; }

// Calls `body` with the dtype as a constant, so that a template can be chosen by it.
template <class Body>
void with_dtype(DType dtype, Body body) {
  if (dtype == DType::kFloat32) return body(std::integral_constant<DType, DType::kFloat32>{});
  if (dtype == DType::kBFloat16) return body(std::integral_constant<DType, DType::kBFloat16>{});
  body(std::integral_constant<DType, DType::kFloat16>{});
}

JMO_SHARED float from_bits(uint32_t bits) {
  float value;
  memcpy(&value, &bits, 4);
  return value;
}

JMO_SHARED uint32_t to_bits(float value) {
  uint32_t bits;
  memcpy(&bits, &value, 4);
  return bits;
}

JMO_SHARED float from_float16(uint16_t half) {
#ifdef __CUDA_ARCH__
  return __half2float(__ushort_as_half(half));
#else
  const uint32_t sign = uint32_t(half & 0x8000) << 16, rest = half & 0x7fff;
  if (rest < 0x400) return from_bits(sign | to_bits(float(rest) * 0x1p-24f));
  return from_bits(sign | ((rest << 13) + ((rest >= 0x7c00 ? 224u : 112u) << 23)));
#endif
}

JMO_SHARED uint16_t to_float16(float value) {
#ifdef __CUDA_ARCH__
  return __half_as_ushort(__float2half_rn(value));
#else
  const uint32_t sign = to_bits(value) >> 16 & 0x8000, rest = to_bits(value) & 0x7fffffff;
  if (rest > 0x7f800000) return 0x7fff;
  if (rest >= to_bits(65520.f)) return sign | 0x7c00;
  // Floats just above one half are 2^-24 apart, like the denormals of float16, so this addition does the rounding.
  if (rest < to_bits(0x1p-14f)) return sign | (to_bits(from_bits(rest) + 0.5f) - to_bits(0.5f));
  return sign | ((rest - (112u << 23) + 0xfff + (rest >> 13 & 1)) >> 13);
#endif
}

JMO_SHARED uint16_t to_bfloat16(float value) {
  const uint32_t bits = to_bits(value);
  return value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

JMO_SHARED float read_as_float(DType dtype, const void* array, int64_t index) {
  if (dtype == DType::kFloat32) return static_cast<const float*>(array)[index];
  const uint16_t bits = static_cast<const uint16_t*>(array)[index];
  return dtype == DType::kBFloat16 ? from_bits(uint32_t(bits) << 16) : from_float16(bits);
}

// Rounds to nearest, ties to even.
JMO_SHARED void write_rounded(DType dtype, void* array, int64_t index, float value) {
  if (dtype == DType::kFloat32) {
    static_cast<float*>(array)[index] = value;
  } else {
    static_cast<uint16_t*>(array)[index] = dtype == DType::kBFloat16 ? to_bfloat16(value) : to_float16(value);
  }
}

// The platforms' own exp functions differ in the last bit, so this one is spelled out: 2^whole times a series.
JMO_SHARED float exponential(float x) {
  constexpr float kRounder = 0x1.8p23f;
  float power = x * 1.44269502f;
  power = power > -126.f ? power : -126.f;
  power = power < 126.f ? power : 126.f;
  const float shifted = power + kRounder, r = (power - (shifted - kRounder)) * 0.693147182f;
  float series = fmaf(r, 1.f / 720, 1.f / 120);
  series = fmaf(series, r, 1.f / 24);
  series = fmaf(series, r, 1.f / 6);
  series = fmaf(series, r, 0.5f);
  series = fmaf(series, r, 1.f);
  series = fmaf(series, r, 1.f);
  return series * from_bits((to_bits(shifted) + 127) << 23);
}

}  // namespace jmo
