// Looks up a codebook with byte permutes, 64 indices at a time, as AVX-512 VBMI can. The time grows with the codebook,
// and for the small ones it is far less than that of gathers.
//
// L is a Lanes of 16 with permute(indices, table of 64) and permute(indices, two tables of 64); select(mask, a, b),
// which takes the mask's bits from a; and take_bits(offsets, words), which gives each byte the eight bits from its
// offset in its 64-bit word.
#pragma once

#include "cpu/codebook_cells.h"

namespace jmo {

template <class L, Code kCode>
class CodebookDecoder<L, kCode, Lookup::kPermutes> {
 public:
  JMO_SHARED explicit CodebookDecoder(const char* cell) : cell_(cell), tables_(tables()) {}

  template <class Use>
  JMO_SHARED void decode(size_t, size_t block, Use use) const {
    const Uints flips = Layout::template flips<Uints>(cell_, block);
#pragma GCC unroll 2
    for (int first = 0; first < 8; first += Layout::kColumns) {
      const size_t line = block * (8 / Layout::kColumns) + first / 4;
      const Bytes low = Layout::template line<Bytes>(cell_, line);
      const Bytes high = Bytes(Layout::template high_bytes<Uints>(cell_, line));
      Uints levels[2];
#pragma GCC unroll 2
      for (int half = 0; half < 2; ++half)
        levels[half] = Uints(find<Layout::kEntries>(tables_.halves[half], low, high));
      if constexpr (Layout::kColumns == 4) {  // Both halves of a quad must be in one word.
        const Uints early = levels[0], turned = levels[1] << 16 | levels[1] >> 16;
        levels[0] = L::select(0xffff, early, turned), levels[1] = L::select(0xffff, turned, early);
      }
#pragma GCC unroll 8
      for (int i = 0; i < Layout::kColumns; ++i) {
        const Uints own = Uints(L::take_bits(offsets(i), levels[Layout::kColumns == 4 ? i / 2 : i % 2]));
        const int shift = Layout::sign_bit(first + i) - kLevelBits;
        const Uints signs = shift < 0 ? flips << -shift : flips >> shift;
        use(first + i, Words(L::permute(Bytes(L::select(kLevelMask, own, signs)), tables_.values)));
      }
    }
  }

 private:
  using Layout = CodebookCell<kCode>;
  using Uints = typename L::Uints;
  using Words = typename L::Words;
  using Bytes = typename L::Bytes;
  static constexpr int kLevelBits = Layout::kColumns == 4 ? 3 : 2, kFieldBits = 16 / Layout::kColumns;
  static constexpr uint32_t kLevelMask = 0x01010101u * ((1 << kLevelBits) - 1);

  struct Tables {
    Bytes halves[2][Layout::kEntries / 64];  // The levels of half an entry's columns fill a byte.
    Bytes values;                            // by a level, with its flip in the next bit and anything above that
  };

  __attribute__((noinline)) static Tables make_tables() {
    constexpr uint8_t kZero = uint8_t(Layout::kZeros);
    constexpr int kLevelStep = (kZero + 1) / 8;  // The magnitudes of four columns are about so far apart.
    constexpr Table kValues = traits_of(kCode).table;
    Tables tables{};
    Table values = kValues;
    for (int index = 0; index < Layout::kEntries; ++index) {
      for (int column = 0; column < Layout::kColumns; ++column) {
        const uint8_t byte = Layout::entries()[index] >> column % 4 * 8;
        const int level = Layout::kColumns == 4 ? byte / kLevelStep : byte >> column / 4 * 4 & 3,
                  at = column * kFieldBits;
        if (Layout::kColumns == 4) values.value[level] = kZero + byte, values.value[8 + level] = kZero - byte;
        tables.halves[at / 8][index / 64][index % 64] |= level << at % 8;
      }
    }
    for (int i = 0; i < 64; ++i) tables.values[i] = values.value[i % (2 << kLevelBits)];
    return tables;
  }

  JMO_SHARED static const Tables& tables() {
    static const Tables kTables = make_tables();
    return kTables;
  }

  // Among kEntries, by halves.
  template <int kEntries>
  JMO_SHARED static Bytes find(const Bytes* table, Bytes low, Bytes high) {
    if constexpr (kEntries == 128) {
      return L::permute(low, table[0], table[1]);
    } else {
      constexpr uint8_t kBit = kEntries == 256 ? 128 : kEntries / 512;
      const Bytes early = find<kEntries / 2>(table, low, high),
                  late = find<kEntries / 2>(table + kEntries / 128, low, high);
      return ((kEntries == 256 ? low : high) & kBit) != 0 ? late : early;
    }
  }

  // Where the columns of a line's quad i have their levels, for both rows of a 64-bit word.
  JMO_SHARED static Words offsets(int i) {
    const uint32_t of_four = (i < 2 ? 0x14100400u : 0x04001410u) + i % 2 * 0x08080808u;
    const uint64_t row = Layout::kColumns == 4 ? of_four : 0x06040200u + i / 2 * 0x08080808u;
    return Words{} + (row | (row + 0x20202020u) << 32);
  }

  const char* const cell_;
  const Tables& tables_;
};

}  // namespace jmo
