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
  static Avx2 all(float value) { return {_mm256_set1_ps(value)}; }
  static Avx2 load(const float* from) { return {_mm256_loadu_ps(from)}; }
  void store(float* to) const { _mm256_storeu_ps(to, v); }
  static Avx2 fma(Avx2 a, Avx2 b, Avx2 c) { return {_mm256_fmadd_ps(a.v, b.v, c.v)}; }

  float sum() const {
    const __m128 four = _mm256_castps256_ps128(v) + _mm256_extractf128_ps(v, 1), two = four + _mm_movehl_ps(four, four);
    return two[0] + two[1];
  }

  template <Format kFormat>
  static Avx2 decode(const void* from, float scale) {
    const auto* vector = static_cast<const __m128i*>(from);
    if constexpr (kFormat == Format::kFloat32) {
      return load(static_cast<const float*>(from));
    } else if constexpr (kFormat == Format::kFloat16) {
      return {_mm256_cvtph_ps(_mm_loadu_si128(vector))};
    } else if constexpr (kFormat == Format::kBFloat16) {
      return {_mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtepu16_epi32(_mm_loadu_si128(vector)), 16))};
    } else if constexpr (kFormat == Format::kInt8) {
      return {_mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadl_epi64(vector))) * scale};
    } else if constexpr (kFormat == Format::kFp8) {
      const __m128i shifted = _mm_slli_epi16(_mm_cvtepi8_epi16(_mm_loadl_epi64(vector)), 7);
      return {_mm256_cvtph_ps(_mm_andnot_si128(_mm_set1_epi16(0x4000), shifted)) * scale};
    } else {
      int codes;
      memcpy(&codes, from, sizeof codes);
      const __m256i top = _mm256_sllv_epi32(_mm256_set1_epi32(codes), _mm256_setr_epi32(28, 24, 20, 16, 12, 8, 4, 0));
      if constexpr (kFormat == Format::kInt4) return {_mm256_cvtepi32_ps(_mm256_srai_epi32(top, 28)) * scale};
      const __m256 magnitudes = _mm256_setr_ps(0, 0.5, 1, 1.5, 2, 3, 4, 6) * 0x1p-14f;
      const __m256 sign = _mm256_and_ps(_mm256_castsi256_ps(top), _mm256_set1_ps(-0.f));
      return {_mm256_or_ps(_mm256_permutevar8x32_ps(magnitudes, _mm256_srli_epi32(top, 28)), sign) * scale};
    }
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
