// Cells whose codes are indices into one of the grids of GGUF's IQ types. They have 256 columns, and as many bits as
// the file's blocks.
//
// An entry of four columns is their magnitudes, a byte each. An entry of eight, an octet, is their levels, which the
// code's table turns into values: byte j has column j in its low nibble and column 4 + j in its high one. An index is
// followed by flips, which are its columns' signs, or for IQ1 the direction in which all of them are shifted.
//
// As everywhere in a tile, a line is a word for each row. A block is 32 columns. In order, a cell has:
//  - the indices' low bytes, four to a word;
//  - their high bits, in a plane of two bits and a plane of one, as far as they have them. Line l of the low bytes has
//    those of a plane of b bits in line l * b / 8, at bit l * b % 8 of each byte;
//  - the flips. Signs take a line for each block, with octet k's at bit k of its columns' nibbles. Where only seven are
//    stored, the eighth makes their number even, and the top nibble holds the block's scale or its indices' high bits.
//    Shifts take one line: octet k of block b has bit b of byte k, or the whole block has the bit above its scale.
//
// Word is uint32_t, or a vector of them for neighbouring rows. `rows` points at the first one's in the cell's first
// line.
#pragma once

#include "formats/codebook_entries.h"
#include "formats/format.h"

namespace jmo {

template <Code kCode>
struct CodebookCell {
  static constexpr int kColumns = traits_of(kCode).book.columns, kHighBits = traits_of(kCode).book.high_bits;
  static constexpr int kFirstEntry = traits_of(kCode).book.first, kEntries = traits_of(kCode).book.entries();
  static constexpr Flips kFlips = traits_of(kCode).book.flips;
  static constexpr bool kHasSigns = kFlips == Flips::kSigns || kFlips == Flips::kSevenSigns;
  static constexpr bool kHighInSigns = kHighBits && kFlips == Flips::kSevenSigns;
  static constexpr int kLowLines = kCellColumns / kColumns / 4;
  static constexpr int kOneBitLine = kLowLines + (kHighBits & 2) * kLowLines / 8;
  static constexpr int kFlipLine = kLowLines + (kHighInSigns ? 0 : kHighBits * kLowLines / 8);
  // The value of a weight of zero, in each byte.
  static constexpr uint32_t kZeros = 0x01010101u * (traits_of(kCode).largest / 2);

  JMO_SHARED static const uint32_t* entries() { return codebook_entries() + kFirstEntry; }

  template <class Word>
  JMO_SHARED static Word line(const char* rows, unsigned number) {
    return load<Word>(rows + number * kLineBytes);
  }

  // The high bytes of the four indices whose low ones are in line `low`.
  template <class Word>
  JMO_SHARED static Word high_bytes(const char* rows, unsigned low) {
    if constexpr (kHighInSigns) return (line<Word>(rows, kFlipLine + low) >> 28) * 0x00204081u & 0x01010101u;
    Word high{};
    if constexpr (kHighBits & 2) high = line<Word>(rows, kLowLines + low / 4) >> low % 4 * 2 & 0x03030303u;
    if constexpr (kHighBits & 1)
      high |= (line<Word>(rows, kOneBitLine + low / 8) >> low % 8 & 0x01010101u) << (kHighBits - 1);
    return high;
  }

  // All of a block's flips, as its signs are laid out.
  template <class Word>
  JMO_SHARED static Word flips(const char* rows, unsigned block) {
    const Word stored = line<Word>(rows, kFlipLine + (kHasSigns ? block : 0));
    if constexpr (kFlips == Flips::kSigns) {
      return stored;
    } else if constexpr (kFlips == Flips::kSevenSigns) {
      Word parity = stored ^ stored << 16;
      parity ^= parity << 8, parity ^= parity << 4;
      return stored ^ (parity & 0xf0000000u);
    } else if constexpr (kFlips == Flips::kShiftOfBlock) {
      return 0u - (stored >> (4 * block + 3) & 1u);
    } else {
      return ((stored >> block & 0x01010101u) * 0x10204080u >> 28) * 0x11111111u;
    }
  }

  // An entry of eight columns with its flips: each nibble is then a place in the code's table.
  template <class Word>
  JMO_SHARED static Word flipped_levels(Word entry, Word flips, unsigned octet) {
    if constexpr (kFlips == Flips::kShiftOfBlock) return entry | (flips & 0x44444444u);
    return entry | ((octet < 2 ? flips << (2 - octet) : flips >> (octet - 2)) & 0x44444444u);
  }

  // Where a quad of the block has its signs, in each byte of the flips.
  JMO_SHARED static constexpr unsigned sign_bit(unsigned quad) { return quad % 2 * 4 + quad / 2; }

  // The plain statement of what every kernel decodes: the values of one row's quad, a byte each.
  JMO_SHARED static uint32_t values(const char* row, unsigned quad) {
    const unsigned at = quad * 4 / kColumns, shift = at % 4 * 8;
    const uint32_t low = line<uint32_t>(row, at / 4) >> shift & 255,
                   high = high_bytes<uint32_t>(row, at / 4) >> shift & 255;
    const uint32_t entry = entries()[high << 8 | low], signs = flips<uint32_t>(row, quad / 8);
    if constexpr (kColumns == 4) {
      const uint32_t negative = (signs >> sign_bit(quad % 8) & 0x01010101u) * 255;
      return kZeros + (entry & ~negative) - (entry & negative);
    } else {
      constexpr uint64_t kValues = traits_of(kCode).table.eight(0);
      const uint32_t places = flipped_levels(entry, signs, quad % 8 / 2) >> quad % 2 * 4;
      uint32_t values = 0;
      for (int i = 0; i < 32; i += 8) values |= uint32_t(kValues >> (places >> i & 7) * 8 & 255) << i;
      return values;
    }
  }
};

}  // namespace jmo
