// What the two AVX-512 tiers share. Its namespace keeps each file's copy apart.
#pragma once

#include <immintrin.h>

#include "cpu/cells.h"
#include "cpu/x86_lookups.h"

namespace jmo {
namespace {

struct Avx512Lanes : Lanes<16> {
  static Floats all(float value) { return _mm512_set1_ps(value); }
  static Floats fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
  static Ints signed_bytes(const void* from) { return Ints(_mm512_cvtepi8_epi32(load<__m128i>(from))); }

  template <Code kCode>
  static Floats decode(const void* from) {
    if constexpr (kCode == Code::kFloat32) {
      return load<Floats>(from);
    } else if constexpr (kCode == Code::kFloat16) {
      return _mm512_cvtph_ps(load<__m256i>(from));
    } else if constexpr (kCode == Code::kBFloat16) {
      return _mm512_castsi512_ps(_mm512_slli_epi32(_mm512_cvtepu16_epi32(load<__m256i>(from)), 16));
    } else {
      const __m256i shifted = _mm256_slli_epi16(_mm256_cvtepi8_epi16(load<__m128i>(from)), 7);
      return _mm512_cvtph_ps(_mm256_andnot_si256(_mm256_set1_epi16(0x4000), shifted));
    }
  }

  static Words look_up(const Table& table, Words codes) {
    return Words(_mm512_shuffle_epi8(_mm512_broadcast_i32x4(load<__m128i>(&table)), __m512i(codes)));
  }

  static Words look_up_nibbles(const Table& table, Words bytes) { return look_up(table, bytes); }

  static Bytes negate_where(Uints bytes, Uints signs, int bit) {
    const __mmask64 negative = _mm512_test_epi8_mask(__m512i(signs), _mm512_set1_epi8(char(1 << bit)));
    return Bytes(_mm512_mask_sub_epi8(__m512i(bytes), negative, __m512i{}, __m512i(bytes)));
  }

  static Uints gather(const uint32_t* codebook, Uints indices) {
    __mmask16 all = 0xffff;
    asm("" : "+Yk"(all));  // With a mask that it knows, the compiler gathers into a register that may still be busy.
    return Uints(_mm512_mask_i32gather_epi32(__m512i{}, all, __m512i(indices), codebook, 4));
  }

  template <class Layout>
  struct LoadedHalves : LoadedEntries<Layout> {
    using LoadedEntries<Layout>::LoadedEntries;

    JMO_SHARED void read(size_t, size_t line, Uints (&to)[4]) const {
      Lanes<8>::Uints top[4], bottom[4];
      LoadedEntries<Layout>::read(0, line, top), LoadedEntries<Layout>::read(8, line, bottom);
#pragma GCC unroll 4
      for (int i = 0; i < 4; ++i)
        to[i] = Uints(_mm512_inserti64x4(_mm512_castsi256_si512(__m256i(top[i])), __m256i(bottom[i]), 1));
    }
  };

  template <class Layout, Lookup kLookup>
  using Entries =
      std::conditional_t<kLookup == Lookup::kGathers, GatheredEntries<Layout, Avx512Lanes>, LoadedHalves<Layout>>;
};

}  // namespace
}  // namespace jmo
