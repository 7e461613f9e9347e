// How a matrix is stored: in rows of plain floats, or in tiles, which hold every packed format; see formats/tiles.h.
#pragma once

#include "base/arithmetic.h"
#include "base/error.h"

namespace jmo {

// What stands for one weight. The first three are the values of DType. From kUint2 on, a code stands for an integer
// that fits in a signed byte: the last two through a table.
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
  kUint8,
  kE2m1,
  kIq4
};

// What stands for a scale, a minimum or a factor.
enum class Number : uint32_t {
  kNone,
  kFloat32,
  kBFloat16,
  kFloat16,
  kInt8,
  kE4m3,
  kE8m0,
  kLowNibble,
  kHighNibble,    // of the scale's own byte
  kSharedFloat32  // one for all the rows of a tile
};

// weight = fmaf(scale, the code's value, -minimum), which is what each file format's own library computes.
struct Format {
  Code code : 4;
  uint32_t tiled : 1;
  uint32_t zero : 8;         // subtracted from an integer code, after its table if it has one
  uint32_t group_shift : 4;  // 2 ** this many columns share a scale and a minimum
  Number scale : 4, minimum : 4;
  Number factor : 4;         // for each row of a cell: one multiplies its scales, and another its minimums
  uint32_t zero_points : 1;  // A minimum is to be multiplied by its scale.
  uint32_t unused_ : 2;      // Zero, since the bits of a format stand in compiled programs.

  Format() = default;
  JMO_SHARED constexpr Format(Code code, bool tiled, int zero = 0, int group_shift = 0, Number scale = Number::kNone,
                              Number minimum = Number::kNone, Number factor = Number::kNone)
      : code(code),
        tiled(tiled),
        zero(zero),
        group_shift(group_shift),
        scale(scale),
        minimum(minimum),
        factor(factor),
        zero_points(0),
        unused_(0) {}
  JMO_SHARED static constexpr Format plain(DType dtype) { return {Code(dtype), false}; }

  bool operator==(const Format&) const = default;
  JMO_SHARED constexpr DType dtype() const { return DType(code); }  // of a plain matrix
  JMO_SHARED constexpr bool has_minimums() const { return minimum != Number::kNone; }
};
static_assert(sizeof(Format) == sizeof(uint32_t));

JMO_SHARED constexpr bool is_integer(Code code) { return code >= Code::kUint2; }
JMO_SHARED constexpr bool has_table(Code code) { return code >= Code::kE2m1; }

// The tables here are digits of one constant, which a kernel looks up without a branch.
JMO_SHARED constexpr int bits_of(Code code) {
  return code == Code::kFloat32 ? 32 : code <= Code::kFloat16 ? 16 : 0x448654328000 >> 4 * int(code) & 15;
}
JMO_SHARED constexpr int size_of(Number number) { return 0x0011112240ull >> 4 * int(number) & 15; }

// A table's values, plus Format::zero so that none is negative. Those of e2m1 are doubled, to be whole.
struct alignas(16) Table {
  uint8_t value[16];
};
JMO_SHARED constexpr Table table_of(Code code) {
  if (code == Code::kE2m1) return {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};
  return {1, 24, 45, 63, 79, 93, 106, 118, 129, 141, 153, 166, 181, 197, 217, 241};
}
JMO_SHARED constexpr int largest_value(Code code) {
  return code == Code::kE2m1 ? 24 : code == Code::kIq4 ? 241 : is_integer(code) ? (1 << bits_of(code)) - 1 : 0;
}

// An e4m3 code is moved into a float16, where it comes out 256 times smaller.
JMO_SHARED constexpr uint16_t e4m3_as_float16(uint32_t code) { return (code & 0x80) << 8 | (code & 0x7f) << 7; }
// What the scales make up for.
JMO_SHARED constexpr float unit_of(Code code) { return code == Code::kE4m3 ? 256.f : code == Code::kE2m1 ? 0.5f : 1.f; }

JMO_SHARED void refuse_code(Code code) {
#ifdef __CUDA_ARCH__
  __trap();
#else
  throw Error("no kernel takes weights of code ", int(code), " in this format");
#endif
}

template <Code kCode>
using CodeConstant = std::integral_constant<Code, kCode>;

// Calls `body` with the code as a constant, so that a template can be chosen by it. The code is kFirst or a later one.
template <Code kFirst = Code::kFloat32, class Body>
JMO_SHARED void with_code(Code code, Body body) {
  if (code == kFirst) return body(CodeConstant<kFirst>{});
  if constexpr (kFirst != Code::kIq4) {
    with_code<static_cast<Code>(int(kFirst) + 1)>(code, body);
  } else {
    refuse_code(code);
  }
}

}  // namespace jmo
