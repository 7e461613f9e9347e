// Compiled with -mavx2 -mfma -mf16c.
#ifdef __x86_64__
#include <immintrin.h>

#include "cpu/integer_cells.h"
#include "cpu/kernels.h"
#include "cpu/x86_lookups.h"

namespace jmo {
namespace {

struct Avx2 : Lanes<8> {
  static constexpr int kTokens = 2;

  static Floats all(float value) { return _mm256_set1_ps(value); }
  static Floats fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }

  static float sum(Floats v) {
    const __m128 four = _mm256_castps256_ps128(v) + _mm256_extractf128_ps(v, 1), two = four + _mm_movehl_ps(four, four);
    return two[0] + two[1];
  }

  template <Code kCode>
  static Floats decode(const void* from) {
    const auto* vector = static_cast<const __m128i*>(from);
    if constexpr (kCode == Code::kFloat32) {
      return load<Floats>(from);
    } else if constexpr (kCode == Code::kFloat16) {
      return _mm256_cvtph_ps(_mm_loadu_si128(vector));
    } else if constexpr (kCode == Code::kBFloat16) {
      return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtepu16_epi32(_mm_loadu_si128(vector)), 16));
    } else {
      const __m128i shifted = _mm_slli_epi16(_mm_cvtepi8_epi16(_mm_loadl_epi64(vector)), 7);
      return _mm256_cvtph_ps(_mm_andnot_si128(_mm_set1_epi16(0x4000), shifted));
    }
  }

  static Ints signed_bytes(const void* from) {
    return Ints(_mm256_cvtepi8_epi32(_mm_loadl_epi64(static_cast<const __m128i*>(from))));
  }

  static Words look_up(const Table& table, Words codes) {
    return Words(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load<__m128i>(&table)), __m256i(codes)));
  }

  static Words look_up_nibbles(const Table& table, Words bytes) { return look_up(table, bytes); }

  // A sign of zero would clear its byte, so each is given a one below the bit that counts.
  static Bytes negate_where(Uints bytes, Uints signs, int bit) {
    const Uints on_top = bit == 7 ? signs | 0x01010101u : (signs << 1 | 0x01010101u) << (6 - bit);
    return Bytes(_mm256_sign_epi8(__m256i(bytes), __m256i(on_top)));
  }

  static constexpr Lookup kLastLookup = Lookup::kGathers;

  static Uints gather(const uint32_t* codebook, Uints indices) {
    __m256i all = _mm256_set1_epi32(-1);
    asm("" : "+x"(all));  // With a mask that it knows, the compiler gathers into a register that may still be busy.
    return Uints(
        _mm256_mask_i32gather_epi32(__m256i{}, reinterpret_cast<const int*>(codebook), __m256i(indices), all, 4));
  }

  template <class Layout, Lookup kLookup>
  using Entries = std::conditional_t<kLookup == Lookup::kGathers, GatheredEntries<Layout, Avx2>, LoadedEntries<Layout>>;

  static void fold(float (*sums)[kSums], float* out) {
    __m128 row[4];
    for (int r = 0; r < 4; ++r) {
      const auto pair = [&](int i) { return load<Floats>(sums[r] + i) + load<Floats>(sums[r] + i + 32); };
      const __m256 eight = (pair(0) + pair(16)) + (pair(8) + pair(24));
      row[r] = _mm256_castps256_ps128(eight) + _mm256_extractf128_ps(eight, 1);
    }
    _MM_TRANSPOSE4_PS(row[0], row[1], row[2], row[3]);
    _mm_storeu_ps(out, (row[0] + row[2]) + (row[1] + row[3]));
  }
};

struct Avx2Integers : Avx2 {
  static constexpr int kTokens = 4;

  // maddubs gives 16-bit sums, so as many quads are added in those as cannot overflow. Even one quad of whole bytes
  // could, so those are taken as signed, and their signs move to x.
  template <Code kCode>
  struct Dot {
    static constexpr int kQuads = 32767 / (2 * 127 * largest_value(kCode)), kOffset = kQuads ? 0 : 128;
    __m256i narrow{}, wide{};

    void add(Words values, int32_t x, int quad, bool last) {
      __m256i left = __m256i(values), right = _mm256_set1_epi32(x);
      if constexpr (!kQuads) {
        left ^= _mm256_set1_epi8(char(0x80));
        right = _mm256_sign_epi8(right, left), left = _mm256_abs_epi8(left);
      }
      constexpr int kRun = kQuads >= 4 ? kQuads / 4 * 4 : kQuads ? kQuads : 1;
      const __m256i pairs = _mm256_maddubs_epi16(left, right);
      narrow = quad % kRun ? _mm256_add_epi16(narrow, pairs) : pairs;
      if (last || quad % kRun == kRun - 1)
        wide = _mm256_add_epi32(wide, _mm256_madd_epi16(narrow, _mm256_set1_epi16(1)));
      // Or the compiler reorders these sums so that every product is live at once, and spills them.
      if (!last) quad % kRun == kRun - 1 ? pin(wide) : pin(narrow);
    }
    static void pin(__m256i& sums) { asm("" : "+x"(sums)); }
    Ints total() const { return Ints(wide); }
  };
};

}  // namespace

void project_avx2_integers(const Matrix& matrix, int first, int rows, const Int8Cell* const* x, float* const* out,
                           int tokens, Lookup lookup) {
  IntegerCells<Avx2Integers>::project(matrix, first, rows, x, out, tokens, lookup);
}

const Kernels* make_avx2_kernels(ProjectIntegers* integers, const Lookups& lookups) {
  return new VectorKernels<Avx2>(integers, lookups);
}

}  // namespace jmo
#endif
