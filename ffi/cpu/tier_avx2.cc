// Compiled with -mavx2 -mfma -mf16c.
#ifdef __x86_64__
#include <immintrin.h>

#include "cpu/tiled_kernels.h"

namespace jmo {
namespace {

struct Avx2 {
  static constexpr int kWidth = 8, kTokens = 2;
  __m256 v;

  static Avx2 zero() { return {_mm256_setzero_ps()}; }
  static Avx2 load(const float* from) { return {_mm256_loadu_ps(from)}; }
  void store(float* to) const { _mm256_storeu_ps(to, v); }
  static Avx2 fma(Avx2 a, Avx2 b, Avx2 c) { return {_mm256_fmadd_ps(a.v, b.v, c.v)}; }

  template <DType kType>
  static Avx2 widen(const void* from) {
    if constexpr (kType == DType::kFloat32) return load(static_cast<const float*>(from));
    const __m128i halves = _mm_loadu_si128(static_cast<const __m128i*>(from));
    if constexpr (kType == DType::kFloat16) return {_mm256_cvtph_ps(halves)};
    return {_mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtepu16_epi32(halves), 16))};
  }

  static void fold(float (*sums)[kSums], float* out) {
    __m128 row[4];
    for (int r = 0; r < 4; ++r) {
      const auto pair = [&](int i) { return load(sums[r] + i).v + load(sums[r] + i + 32).v; };
      const __m256 eight = (pair(0) + pair(16)) + (pair(8) + pair(24));
      row[r] = _mm256_castps256_ps128(eight) + _mm256_extractf128_ps(eight, 1);
    }
    _MM_TRANSPOSE4_PS(row[0], row[1], row[2], row[3]);
    _mm_storeu_ps(out, (row[0] + row[2]) + (row[1] + row[3]));
  }
};

}  // namespace

const Kernels& avx2_kernels() {
  static const TiledKernels<Avx2> kernels;
  return kernels;
}

}  // namespace jmo
#endif
