// Reads the blocks of GGUF's IQ1, IQ2 and IQ3 types into the layout of formats/codebooks.h, which only moves their
// bits.
#include "formats/packing.h"

namespace jmo {
namespace {

uint16_t half_at(const uint8_t* at) { return load<uint16_t>(at); }
uint32_t word_at(const uint8_t* at) { return load<uint32_t>(at); }

// From a bit for each of an octet's columns to the lowest bit of that column's nibble.
constexpr auto kSignNibbles = [] {
  std::array<uint32_t, 256> nibbles{};
  for (int signs = 0; signs < 256; ++signs) {
    for (int column = 0; column < 8; ++column)
      nibbles[signs] |= (signs >> column & 1) << (column % 4 * 8 + column / 4 * 4);
  }
  return nibbles;
}();

// A block's line of signs, from four fields of kBits that are kStride bits apart.
template <int kBits, int kStride = kBits>
uint32_t sign_word(uint64_t fields) {
  uint32_t word = 0;
  for (int octet = 0; octet < 4; ++octet) word |= kSignNibbles[fields >> octet * kStride & ((1 << kBits) - 1)] << octet;
  return word;
}

// Four fields of kBits, kStride bits apart, as bytes.
template <int kBits, int kStride = kBits>
uint32_t as_bytes(uint64_t fields) {
  uint32_t bytes = 0;
  for (int i = 0; i < 4; ++i) bytes |= (fields >> i * kStride & ((1 << kBits) - 1)) << 8 * i;
  return bytes;
}

// `low(line)` and `high(line)` give those bytes of four indices.
template <Code kCode, class Low, class High>
void write_indices(CellWriter& to, int row, Low low, High high) {
  using Layout = CodebookCell<kCode>;
  uint32_t pairs[Layout::kLowLines / 4] = {}, singles[Layout::kLowLines / 8] = {};
#pragma GCC unroll 16
  for (int line = 0; line < Layout::kLowLines; ++line) {
    to.set_word(row, line, low(line));
    pairs[line / 4] |= (high(line) & 0x03030303) << line % 4 * 2;
    singles[line / 8] |= (high(line) >> (Layout::kHighBits & 2) & 0x01010101) << line % 8;
  }
  for (int i = 0; Layout::kHighBits & 2 && i < Layout::kLowLines / 4; ++i)
    to.set_word(row, Layout::kLowLines + i, pairs[i]);
  for (int i = 0; Layout::kHighBits & 1 && !Layout::kHighInSigns && i < Layout::kLowLines / 8; ++i) {
    to.set_word(row, Layout::kOneBitLine + i, singles[i]);
  }
}

constexpr auto kNoHighBits = [](int) { return 0u; };

auto words_from(const uint8_t* first, int stride = 4) {
  return [=](int line) { return word_at(first + line * stride); };
}

void copy_scales(const uint8_t* nibbles, int lines, CellWriter& to, int row) {
  for (int line = 0; line < lines; ++line) to.set_scale(row, line, word_at(nibbles + 4 * line));
}

// IQ2_XXS and IQ3_XXS have a word for each block, of 28 signs and its scale.
template <Code kCode, int kIndexStride, int kSignsAt, int kSignStride>
void read_xxs(const uint8_t* block, CellWriter& to, int row, int) {
  to.set_factor(row, 0, half_at(block));
  write_indices<kCode>(to, row, words_from(block + 2, kIndexStride), kNoHighBits);
  for (int b = 0; b < 8; ++b) {
    const uint32_t word = word_at(block + kSignsAt + b * kSignStride);
    to.set_scale(row, b, sign_word<7>(word) | (word & 0xf0000000));
  }
}

// An octet has 16 bits: nine of its index, and seven signs.
void read_iq2_xs(const uint8_t* block, CellWriter& to, int row, int) {
  const auto octets = [=](int b) { return load<uint64_t>(block + 2 + 8 * b); };
  to.set_factor(row, 0, half_at(block));
  write_indices<Code::kIq2xs>(to, row, [=](int b) { return as_bytes<8, 16>(octets(b)); }, kNoHighBits);
  for (int b = 0; b < 8; ++b) {
    const uint32_t high = as_bytes<1, 16>(octets(b) >> 8) * 0x10204080 & 0xf0000000;
    to.set_word(row, CodebookCell<Code::kIq2xs>::kFlipLine + b, sign_word<7, 16>(octets(b) >> 9) | high);
  }
  copy_scales(block + 66, 2, to, row);
}

template <Code kCode>
void write_signs(const uint8_t* signs, CellWriter& to, int row) {
  for (int b = 0; b < 8; ++b)
    to.set_word(row, CodebookCell<kCode>::kFlipLine + b, sign_word<8>(word_at(signs + 4 * b)));
}

void read_iq2_s(const uint8_t* block, CellWriter& to, int row, int) {
  to.set_factor(row, 0, half_at(block));
  write_indices<Code::kIq2s>(to, row, words_from(block + 2), [=](int b) { return as_bytes<2>(block[66 + b]); });
  write_signs<Code::kIq2s>(block + 34, to, row);
  copy_scales(block + 74, 2, to, row);
}

void read_iq3_s(const uint8_t* block, CellWriter& to, int row, int) {
  const auto high = [=](int line) { return (block[66 + line / 2] >> line % 2 * 4 & 15) * 0x00204081u & 0x01010101; };
  to.set_factor(row, 0, half_at(block));
  write_indices<Code::kIq3s>(to, row, words_from(block + 2), high);
  write_signs<Code::kIq3s>(block + 74, to, row);
  copy_scales(block + 106, 1, to, row);
}

// A block has 16 bits: three for each index, then its scale and its shift.
void read_iq1_s(const uint8_t* block, CellWriter& to, int row, int) {
  const auto rest = [=](int b) -> uint32_t { return half_at(block + 34 + 2 * b); };
  to.set_factor(row, 0, half_at(block));
  write_indices<Code::kIq1s>(to, row, words_from(block + 2), [=](int b) { return as_bytes<3>(rest(b)); });
  uint32_t scales = 0;
  for (int b = 0; b < 8; ++b) scales |= rest(b) >> 12 << 4 * b;
  to.set_scale(row, 0, scales);
}

// An octet has a nibble: three bits of its index, and its shift. Four scales share 16 bits with a quarter of the
// factor.
void read_iq1_m(const uint8_t* block, CellWriter& to, int row, int) {
  const auto nibbles = [=](int b) { return half_at(block + 32 + 2 * b); };
  write_indices<Code::kIq1m>(to, row, words_from(block), [=](int b) { return as_bytes<3, 4>(nibbles(b)); });
  uint32_t shifts = 0, scales[2] = {};
  for (int b = 0; b < 8; ++b) shifts |= as_bytes<1, 4>(nibbles(b) >> 3) << b;
  to.set_word(row, CodebookCell<Code::kIq1m>::kFlipLine, shifts);
  for (int i = 0; i < 16; ++i) {
    const uint32_t four = half_at(block + 48 + i / 4 * 2);
    scales[i / 8] |= (four >> i % 4 * 3 & 7) << i % 8 * 4;
    scales[i % 2] |= (four >> (12 + i % 4) & 1) << (i / 2 * 4 + 3);
  }
  for (int line = 0; line < 2; ++line) to.set_scale(row, line, scales[line]);
}

}  // namespace

ReadBlock* find_codebook_reader(Code code) {
  using enum Code;
  switch (code) {
    case kIq1s:
      return read_iq1_s;
    case kIq1m:
      return read_iq1_m;
    case kIq2xxs:
      return read_xxs<kIq2xxs, 8, 6, 8>;
    case kIq2xs:
      return read_iq2_xs;
    case kIq2s:
      return read_iq2_s;
    case kIq3xxs:
      return read_xxs<kIq3xxs, 4, 66, 4>;
    case kIq3s:
      return read_iq3_s;
    default:
      throw Error("code ", int(code), " has no codebook");
  }
}

}  // namespace jmo
