// The types in which a packed matrix stores its weights (Code) and its scales (Number). Every property of a code is a
// column of one table, in traits_of.
#pragma once

#include "base/arithmetic.h"
#include "base/error.h"

namespace jmo {

enum class Code : uint32_t {
  kFloat32,
  kBFloat16,
  kFloat16,
  kE4m3,
  kUint2,
  kUint3,
  kUint4,
  kUint5,
  kUint6,
  kUint7,  // in whole bytes. No matrix is stored so, but the CPU unfolds a cell of any codebook into it.
  kUint8,
  kE2m1,
  kIq4,
  kIq1s,
  kIq1m,
  kIq2xxs,
  kIq2xs,
  kIq2s,
  kIq3xxs,
  kIq3s,
  kEnd
};
static_assert(Code(DType::kFloat32) == Code::kFloat32 && Code(DType::kBFloat16) == Code::kBFloat16 &&
              Code(DType::kFloat16) == Code::kFloat16);

// All but floats stand for a value that fits in an unsigned byte, from which Format::zero is subtracted.
enum class CodeKind { kFloat, kInteger, kTable, kCodebook };

struct alignas(16) Table {
  uint8_t value[16];

  JMO_SHARED constexpr uint64_t eight(int first) const {
    uint64_t bytes = 0;
    for (int i = 0; i < 8; ++i) bytes |= uint64_t(value[first + i]) << 8 * i;
    return bytes;
  }
};

// What is stored beside a codebook index: a sign for each column, or the direction of IQ1's shift. See
// formats/codebooks.h.
enum class Flips { kSigns, kSevenSigns, kShiftOfBlock, kShiftOfOctet };

struct Codebook {
  int columns;    // of an entry
  int high_bits;  // of an index, beyond its low byte
  Flips flips;
  int first;  // in codebook_entries()

  JMO_SHARED constexpr int entries() const { return 256 << high_bits; }
};

struct CodeTraits {
  Code code;
  CodeKind kind;
  int eighths;       // of a bit, for each weight
  int cell_shift;    // Cells of wide floats have fewer columns, so that any cell fits in a warp's shared memory.
  int unit_shift;    // A weight is 2 ** this times what its value and its scale make.
  int largest = 0;   // value
  int steps = 0;     // the sizes of step, 16 and 32, for which there are kernels with int8 activations
  Table table = {};  // of values
  Codebook book = {};
};

JMO_SHARED constexpr CodeTraits traits_of(Code code) {
  using enum Code;
  using enum CodeKind;
  using enum Flips;
  constexpr Table kE2m1Values = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};
  constexpr Table kIq4Values = {1, 24, 45, 63, 79, 93, 106, 118, 129, 141, 153, 166, 181, 197, 217, 241};
  // A level's value, and four places later its value when flipped.
  constexpr Table kIq1Values = {2, 10, 18, 0, 0, 8, 16}, kIq2Values = {51, 68, 86, 0, 35, 18, 0};
  constexpr CodeTraits kTraits[] = {
      {kFloat32, kFloat, 256, 6, 0},
      {kBFloat16, kFloat, 128, 7, 0},
      {kFloat16, kFloat, 128, 7, 0},
      {kE4m3, kFloat, 64, 8, 8},
      {kUint2, kInteger, 16, 8, 0, 3, 16 | 32},
      {kUint3, kInteger, 24, 8, 0, 7, 16},
      {kUint4, kInteger, 32, 8, 0, 15, 16 | 32},
      {kUint5, kInteger, 40, 8, 0, 31, 32},
      {kUint6, kInteger, 48, 8, 0, 63, 16},
      {kUint7, kInteger, 64, 8, 0, 127, 16 | 32},
      {kUint8, kInteger, 64, 8, 0, 255, 32},
      {kE2m1, kTable, 32, 8, -1, 24, 16 | 32, kE2m1Values},
      {kIq4, kTable, 32, 8, 0, 241, 32, kIq4Values},
      {kIq1s, kCodebook, 11, 8, -3, 18, 32, kIq1Values, {8, 3, kShiftOfBlock, 0}},
      {kIq1m, kCodebook, 12, 8, -3, 18, 16, kIq1Values, {8, 3, kShiftOfOctet, 0}},
      {kIq2xxs, kCodebook, 8, 8, -3, 86, 32, kIq2Values, {8, 0, kSevenSigns, 2048}},
      {kIq2xs, kCodebook, 16, 8, -3, 86, 16, kIq2Values, {8, 1, kSevenSigns, 2304}},
      {kIq2s, kCodebook, 18, 8, -3, 86, 16, kIq2Values, {8, 2, kSigns, 2816}},
      {kIq3xxs, kCodebook, 16, 8, -1, 62, 32, {}, {4, 0, kSevenSigns, 3840}},
      {kIq3s, kCodebook, 26, 8, 0, 30, 32, {}, {4, 1, kSigns, 4096}},
  };
  return kTraits[int(code)];
}

// The type of a scale, a minimum or a factor. For the kOdd types, a stored s stands for 2s + 1.
enum class Number : uint32_t {
  kNone,
  kFloat32,
  kBFloat16,
  kFloat16,
  kInt8,
  kE4m3,
  kE8m0,
  kLowNibble,
  kHighNibble,     // of the scale's own byte
  kSharedFloat32,  // one for all the rows of a tile
  kOddNibble,      // eight to a word, the first lowest
  kOddTriple,      // the same, without each nibble's top bit
  kOddTopNibble,   // of a word, which also holds the group's signs
  kSpreadFloat16,  // in the top bits that sixteen scales of kOddTriple leave
  kEnd
};

// The room that a number takes for each row.
JMO_SHARED constexpr int own_bits(Number number) {
  using enum Number;
  if (number == kFloat32 || number == kOddTopNibble) return 32;
  if (number == kBFloat16 || number == kFloat16) return 16;
  if (number == kInt8 || number == kE4m3 || number == kE8m0 || number == kLowNibble) return 8;
  return number == kOddNibble || number == kOddTriple ? 4 : 0;
}

// One column of a table, packed kBits to an entry into a few 64-bit constants. A kernel can then look up a value that
// is not known at compile time with shifts alone, with neither a branch nor a load.
template <class Key, int kBits>
struct Digits {
  static constexpr int kEach = 64 / kBits;
  static_assert(int(Key::kEnd) <= 3 * kEach);
  uint64_t words[3] = {};

  template <class Property>
  JMO_SHARED constexpr explicit Digits(Property property) {
    for (int key = 0; key < int(Key::kEnd); ++key)
      words[key / kEach] |= uint64_t(property(Key(key))) << key % kEach * kBits;
  }

  JMO_SHARED constexpr int operator[](Key key) const {
    const unsigned at = unsigned(key);
    const uint64_t word = int(Key::kEnd) <= kEach || at < kEach ? words[0] : at < 2 * kEach ? words[1] : words[2];
    return word >> at % kEach * kBits & ((1 << kBits) - 1);
  }
};

// One of a code's traits, for a code that is known only at run time. The trait must lie in [kLeast, kLeast + 2 **
// kBits).
template <auto kTrait, int kBits, int kLeast = 0>
JMO_SHARED constexpr int trait(Code code) {
  constexpr Digits<Code, kBits> kColumn([](Code each) { return int(traits_of(each).*kTrait) - kLeast; });
  return kColumn[code] + kLeast;
}

JMO_SHARED constexpr CodeKind kind_of(Code code) { return CodeKind(trait<&CodeTraits::kind, 2>(code)); }
JMO_SHARED constexpr bool is_integer(Code code) { return kind_of(code) != CodeKind::kFloat; }
JMO_SHARED constexpr bool has_table(Code code) { return kind_of(code) == CodeKind::kTable; }
JMO_SHARED constexpr bool has_codebook(Code code) { return kind_of(code) == CodeKind::kCodebook; }
JMO_SHARED constexpr int eighths_of(Code code) { return trait<&CodeTraits::eighths, 8, 1>(code); }
JMO_SHARED constexpr int bits_of(Code code) { return eighths_of(code) / 8; }
JMO_SHARED constexpr int cell_shift(Code code) { return trait<&CodeTraits::cell_shift, 2, 6>(code); }
JMO_SHARED constexpr int largest_value(Code code) { return trait<&CodeTraits::largest, 8>(code); }
JMO_SHARED float unit_of(Code code) { return from_bits((127 + trait<&CodeTraits::unit_shift, 4, -3>(code)) << 23); }

JMO_SHARED constexpr int bits_of(Number number) {
  constexpr Digits<Number, 4> kNibbles([](Number each) { return own_bits(each) / 4; });
  return 4 * kNibbles[number];
}

static_assert(
    [] {
      for (int i = 0; i < int(Code::kEnd); ++i) {
        if (traits_of(Code(i)).code != Code(i)) return false;
      }
      return true;
    }(),
    "the traits are in the order of the codes");

// An e4m3 code is moved into a float16, where it comes out 256 times smaller.
JMO_SHARED constexpr uint16_t e4m3_as_float16(uint32_t code) { return (code & 0x80) << 8 | (code & 0x7f) << 7; }

// Each code in a set is a kernel to compile, so a caller names only those that it can meet.
using CodeSet = uint32_t;

template <class Test>
constexpr CodeSet codes_where(Test test) {
  CodeSet set = 0;
  for (int i = 0; i < int(Code::kEnd); ++i) set |= CodeSet(test(Code(i))) << i;
  return set;
}
JMO_SHARED constexpr CodeSet only(Code code) { return 1u << int(code); }

constexpr CodeSet kStoredCodes = codes_where([](Code code) { return code != Code::kUint7; });
constexpr CodeSet kCodebookCodes = codes_where([](Code code) { return has_codebook(code); });
constexpr CodeSet kIntegerCodes = codes_where([](Code code) { return is_integer(code); });

JMO_SHARED void refuse_code(Code code) {
#ifdef __CUDA_ARCH__
  __trap();
#else
  throw Error("no kernel takes weights of code ", int(code), " in this format");
#endif
}

template <Code kCode>
using CodeConstant = std::integral_constant<Code, kCode>;

// Calls `body` with the code as a constant, so that a template can be chosen by it.
template <CodeSet kCodes = kStoredCodes, int kFirst = 0, class Body>
JMO_SHARED void with_code(Code code, Body body) {
  if constexpr (kCodes >> kFirst & 1) {
    if (code == Code(kFirst)) return body(CodeConstant<Code(kFirst)>{});
  }
  if constexpr (kCodes >> kFirst > 1) {
    with_code<kCodes, kFirst + 1>(code, body);
  } else {
    refuse_code(code);
  }
}

}  // namespace jmo
