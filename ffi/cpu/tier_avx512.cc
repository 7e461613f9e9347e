// Compiled with -mavx512f -mfma.
#ifdef __x86_64__
#include <immintrin.h>

#include "cpu/tiled_kernels.h"

namespace jmo {
namespace {

struct Avx512 {
  static constexpr int kWidth = 16, kTokens = 6;
  __m512 v;

  static Avx512 zero() { return {_mm512_setzero_ps()}; }
  static Avx512 load(const float* from) { return {_mm512_loadu_ps(from)}; }
  void store(float* to) const { _mm512_storeu_ps(to, v); }
  static Avx512 fma(Avx512 a, Avx512 b, Avx512 c) { return {_mm512_fmadd_ps(a.v, b.v, c.v)}; }

  template <DType kType>
  static Avx512 widen(const void* from) {
    if constexpr (kType == DType::kFloat32) return load(static_cast<const float*>(from));
    const __m256i halves = _mm256_loadu_si256(static_cast<const __m256i*>(from));
    if constexpr (kType == DType::kFloat16) return {_mm512_cvtph_ps(halves)};
    return {_mm512_castsi512_ps(_mm512_slli_epi32(_mm512_cvtepu16_epi32(halves), 16))};
  }

  // Each step halves the sums per row and doubles the rows per vector, until each quarter holds one row.
  static void fold(float (*sums)[kSums], float* out) {
    const auto sixteen = [&](int r) {
      return (load(sums[r]).v + load(sums[r] + 32).v) + (load(sums[r] + 16).v + load(sums[r] + 48).v);
    };
    const auto eights = [](__m512 a, __m512 b) {
      return _mm512_shuffle_f32x4(a, b, 0x44) + _mm512_shuffle_f32x4(a, b, 0xee);
    };
    const __m512 low = eights(sixteen(0), sixteen(1)), high = eights(sixteen(2), sixteen(3));
    const __m512 fours = _mm512_shuffle_f32x4(low, high, 0x88) + _mm512_shuffle_f32x4(low, high, 0xdd);
    const __m512 twos = fours + _mm512_permute_ps(fours, 0x4e), ones = twos + _mm512_permute_ps(twos, 0xb1);
    _mm_storeu_ps(out, _mm512_castps512_ps128(_mm512_maskz_compress_ps(0x1111, ones)));
  }
};

}  // namespace

const Kernels& avx512_kernels() {
  static const TiledKernels<Avx512> kernels;
  return kernels;
}

}  // namespace jmo
#endif
