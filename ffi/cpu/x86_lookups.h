// The two ways in which x86 reads a vector of a codebook's entries. Its namespace keeps each file's copy apart.
#pragma once

#include <immintrin.h>

#include "cpu/cells.h"

namespace jmo {
namespace {

// Eight rows' entries, by a load for each.
template <class Layout>
class LoadedEntries {
 public:
  // Wide indices are put together for the whole cell first, since a load waits long for a vector that was just stored.
  JMO_SHARED explicit LoadedEntries(const char* cell) : low_(reinterpret_cast<const uint8_t*>(cell)) {
    if constexpr (Layout::kHighBits > 0) {
#pragma GCC unroll 1
      for (int offset = 0; offset < kLineBytes; offset += 32) {
#pragma GCC unroll 16
        for (int line = 0; line < Layout::kLowLines; ++line) {
          const __m256i low = Layout::template line<__m256i>(cell + offset, line);
          const __m256i high = __m256i(Layout::template high_bytes<Lanes<8>::Uints>(cell + offset, line));
          auto* to = reinterpret_cast<__m256i*>(wide_ + line * kLineBytes + offset);
          to[0] = _mm256_unpacklo_epi8(low, high), to[1] = _mm256_unpackhi_epi8(low, high);
        }
      }
    }
  }

  // Their entries for the four indices of a line. The load ports are the limit, so indices are loaded a word at a time.
  JMO_SHARED void read(size_t first_row, size_t line, Lanes<8>::Uints (&to)[4]) const {
    __m128i halves[2][4];
#pragma GCC unroll 8
    for (int row = 0; row < 8; ++row) {
      const Several<uint32_t, 4> indices = indices_of_row(line * kLineBytes + 4 * first_row, row);
#pragma GCC unroll 4
      for (int i = 0; i < 4; ++i) {
        const int entry = Layout::entries()[indices.at[i]];
        __m128i& half = halves[row / 4][i];
        half = row % 4 == 0   ? _mm_cvtsi32_si128(entry)
               : row % 4 == 1 ? _mm_insert_epi32(half, entry, 1)
               : row % 4 == 2 ? _mm_insert_epi32(half, entry, 2)
                              : _mm_insert_epi32(half, entry, 3);
        asm volatile("" : "+x"(half));  // Or the compiler extracts every index first, and spills them.
      }
    }
#pragma GCC unroll 4
    for (int i = 0; i < 4; ++i) to[i] = Lanes<8>::Uints(_mm256_set_m128i(halves[1][i], halves[0][i]));
  }

 private:
  // The compiler would otherwise load each part of the word by itself.
  JMO_SHARED static uint32_t whole_word(const void* from) {
    uint32_t word = load<uint32_t>(from);
    asm("" : "+r"(word));
    return word;
  }

  JMO_SHARED Several<uint32_t, 4> indices_of_row(size_t first, int row) const {
    if constexpr (Layout::kHighBits > 0) {
      // Unpacking leaves the rows in the order 0, 1, 4, 5, 2, 3, 6, 7.
      const uint16_t* own = wide_ + first + row / 2 % 2 * 16 + row / 4 * 8 + row % 2 * 4;
      const uint32_t early = whole_word(own), late = whole_word(own + 2);
      return {early & 0xffff, early >> 16, late & 0xffff, late >> 16};
    } else {
      const uint32_t bytes = whole_word(low_ + first + 4 * row);
      return {bytes & 255, bytes >> 8 & 255, bytes >> 16 & 255, bytes >> 24};
    }
  }

  const uint8_t* low_;
  alignas(64) uint16_t wide_[Layout::kLowLines * kLineBytes];
};

// The entries of a whole slice, by gathers. L has gather(codebook, indices).
template <class Layout, class L>
struct GatheredEntries {
  using Uints = typename L::Uints;
  const char* cell;

  JMO_SHARED void read(size_t first_row, size_t line, Uints (&to)[4]) const {
    const Uints low = Layout::template line<Uints>(cell + 4 * first_row, line);
    const Uints high = Layout::template high_bytes<Uints>(cell + 4 * first_row, line);
    const Uints pairs[2] = {(low & 0x00ff00ffu) | (high << 8 & 0xff00ff00u),
                            (low >> 8 & 0x00ff00ffu) | (high & 0xff00ff00u)};
#pragma GCC unroll 4
    for (int i = 0; i < 4; ++i) to[i] = L::gather(Layout::entries(), i < 2 ? pairs[i] & 0xffffu : pairs[i - 2] >> 16);
  }
};

}  // namespace
}  // namespace jmo
