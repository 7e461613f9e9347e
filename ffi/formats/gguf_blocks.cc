// Reads GGUF's blocks of plain codes. Scales of six bits become bytes; everything else keeps its size.
#include <map>

#include "formats/packing.h"

namespace jmo {
namespace {

uint16_t half_at(const uint8_t* at) { return load<uint16_t>(at); }

// A run of kBytes holds 8 / kBits runs of as many fields, the lowest bits first.
template <int kBits, int kBytes>
void spread(const uint8_t* __restrict from, int fields, uint8_t* __restrict to, int shift = 0) {
  for (int run = 0; run < fields / kBytes; ++run) {
    const uint8_t* bytes = from + run / (8 / kBits) * kBytes;
    const int down = run % (8 / kBits) * kBits;
    for (int i = 0; i < kBytes; i += 8) {
      const uint64_t field = load<uint64_t>(bytes + i) >> down & 0x0101010101010101ull * ((1 << kBits) - 1);
      const uint64_t codes = shift ? load<uint64_t>(to + run * kBytes + i) | field << shift : field;
      memcpy(to + run * kBytes + i, &codes, 8);
    }
  }
}

void read_q8_0(const uint8_t* block, CellWriter& to, int row, int column) {
  to.set_scale(row, column / 32, half_at(block));
  uint8_t* __restrict codes = to.codes(row) + column;
  for (int i = 0; i < 32; ++i) codes[i] = block[2 + i] ^ 0x80;
}

// Q4_0, Q4_1, Q5_0, Q5_1 and IQ4_NL.
template <bool kHasMinimum, bool kHasFifthBit>
void read_small(const uint8_t* block, CellWriter& to, int row, int column) {
  const uint8_t *fifth = block + (kHasMinimum ? 4 : 2), *nibbles = fifth + (kHasFifthBit ? 4 : 0);
  uint8_t* codes = to.codes(row) + column;
  to.set_scale(row, column / 32, half_at(block));
  if (kHasMinimum) to.set_minimum<uint16_t>(row, column / 32, half_at(block + 2) ^ 0x8000);  // The file's is added.
  spread<4, 16>(nibbles, 32, codes);
  for (int i = 0; kHasFifthBit && i < 32; ++i) codes[i] |= (fifth[i / 8] >> i % 8 & 1) << 4;
}

void read_mxfp4(const uint8_t* block, CellWriter& to, int row, int column) {
  to.set_scale(row, column / 32, block[0]);
  spread<4, 16>(block + 1, 32, to.codes(row) + column);
}

// A scale has no sign, and e4m3's NaN stands for zero.
void read_nvfp4(const uint8_t* block, CellWriter& to, int row, int column) {
  for (int i = 0; i < 4; ++i) to.set_scale<uint8_t>(row, column / 16 + i, block[i] == 0x7f ? 0 : block[i] & 0x7f);
  spread<4, 8>(block + 4, 64, to.codes(row) + column);
}

void read_q2_0(const uint8_t* block, CellWriter& to, int row, int column) {
  to.set_scale(row, column / 64, half_at(block));
  uint8_t* __restrict codes = to.codes(row) + column;
  for (int quad = 0; quad < 16; ++quad) {
    const uint32_t pairs = block[2 + quad] | block[2 + quad] << 12, bytes = (pairs | pairs << 6) & 0x03030303;
    memcpy(codes + 4 * quad, &bytes, sizeof bytes);
  }
}

void read_q2_k(const uint8_t* block, CellWriter& to, int row, int) {
  for (int group = 0; group < 16; ++group) to.set_scale(row, group, block[group]);
  spread<2, 32>(block + 16, 256, to.codes(row));
  for (int which = 0; which < 2; ++which) to.set_factor(row, which, half_at(block + 80 + 2 * which));
}

void read_q3_k(const uint8_t* block, CellWriter& to, int row, int) {
  spread<2, 32>(block + 32, 256, to.codes(row));
  spread<1, 32>(block, 256, to.codes(row), 2);
  for (int group = 0; group < 16; ++group) {
    const int low = block[96 + group % 8] >> group / 8 * 4 & 15, high = block[104 + group % 4] >> group / 4 * 2 & 3;
    to.set_scale<int8_t>(row, group, (low | high << 4) - 32);
  }
  to.set_factor(row, 0, half_at(block + 108));
}

// Q4_K and Q5_K.
template <bool kHasFifthBit>
void read_k_with_minimums(const uint8_t* block, CellWriter& to, int row, int) {
  for (int which = 0; which < 2; ++which) to.set_factor(row, which, half_at(block + 2 * which));
  for (int group = 0; group < 4; ++group) {
    const int scale = block[4 + group], minimum = block[8 + group], later = block[12 + group];
    to.set_scale<int8_t>(row, group, scale & 63);
    to.set_minimum<int8_t>(row, group, minimum & 63);
    to.set_scale<int8_t>(row, group + 4, (later & 15) | scale >> 6 << 4);
    to.set_minimum<int8_t>(row, group + 4, later >> 4 | minimum >> 6 << 4);
  }
  spread<4, 32>(block + (kHasFifthBit ? 48 : 16), 256, to.codes(row));
  if (kHasFifthBit) spread<1, 32>(block + 16, 256, to.codes(row), 4);
}

void read_q6_k(const uint8_t* block, CellWriter& to, int row, int) {
  spread<4, 64>(block, 256, to.codes(row));
  spread<2, 32>(block + 128, 256, to.codes(row), 4);
  for (int group = 0; group < 16; ++group) to.set_scale(row, group, block[192 + group]);
  to.set_factor(row, 0, half_at(block + 208));
}

void read_iq4_xs(const uint8_t* block, CellWriter& to, int row, int) {
  to.set_factor(row, 0, half_at(block));
  for (int group = 0; group < 8; ++group) {
    const int low = block[4 + group / 2] >> group % 2 * 4 & 15, high = half_at(block + 2) >> 2 * group & 3;
    to.set_scale<int8_t>(row, group, (low | high << 4) - 32);
  }
  spread<4, 16>(block + 8, 256, to.codes(row));
}

}  // namespace

ReadBlock* find_block_reader(const std::string& name) {
  static const std::map<std::string, ReadBlock*> readers = {
      {"q8_0", read_q8_0},
      {"q4_0", read_small<false, false>},
      {"q4_1", read_small<true, false>},
      {"q5_0", read_small<false, true>},
      {"q5_1", read_small<true, true>},
      {"q2_0", read_q2_0},
      {"q2_k", read_q2_k},
      {"q3_k", read_q3_k},
      {"q4_k", read_k_with_minimums<false>},
      {"q5_k", read_k_with_minimums<true>},
      {"q6_k", read_q6_k},
      {"iq4_nl", read_small<false, false>},
      {"iq4_xs", read_iq4_xs},
      {"mxfp4_blocks", read_mxfp4},
      {"nvfp4_blocks", read_nvfp4},
  };
  return readers.at(name);
}

}  // namespace jmo
