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

  template <Format kFormat>
  static Avx512 decode(const void* from, float scale) {
    const auto halves = [&] { return _mm256_loadu_si256(static_cast<const __m256i*>(from)); };
    const auto bytes = [&] { return _mm_loadu_si128(static_cast<const __m128i*>(from)); };
    if constexpr (kFormat == Format::kFloat32) {
      return load(static_cast<const float*>(from));
    } else if constexpr (kFormat == Format::kFloat16) {
      return {_mm512_cvtph_ps(halves())};
    } else if constexpr (kFormat == Format::kBFloat16) {
      return {_mm512_castsi512_ps(_mm512_slli_epi32(_mm512_cvtepu16_epi32(halves()), 16))};
    } else if constexpr (kFormat == Format::kInt8) {
      return {_mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(bytes())) * scale};
    } else if constexpr (kFormat == Format::kFp8) {
      const __m256i shifted = _mm256_slli_epi16(_mm256_cvtepi8_epi16(bytes()), 7);
      return {_mm512_cvtph_ps(_mm256_andnot_si256(_mm256_set1_epi16(0x4000), shifted)) * scale};
    } else {
      // The low four bits of each lane pick from the sixteen scaled values.
      const __m512 values =
          kFormat == Format::kInt4
              ? _mm512_setr_ps(0, 1, 2, 3, 4, 5, 6, 7, -8, -7, -6, -5, -4, -3, -2, -1)
              : _mm512_setr_ps(0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.f, -0.5, -1, -1.5, -2, -3, -4, -6) * 0x1p-14f;
      int codes[2];
      memcpy(codes, from, sizeof codes);
      const __m512i spread = _mm512_mask_set1_epi32(_mm512_set1_epi32(codes[0]), 0xff00, codes[1]);
      const __m512i shifts = _mm512_setr_epi32(0, 4, 8, 12, 16, 20, 24, 28, 0, 4, 8, 12, 16, 20, 24, 28);
      return {_mm512_permutexvar_ps(_mm512_srlv_epi32(spread, shifts), values * scale)};
    }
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
