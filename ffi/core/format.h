// How weights are stored. A packed weight is its code's value times its block's scale, rounded once to float32.
#pragma once

#include "core/arithmetic.h"

namespace jmo {

// The first three are the values of DType. Of two 4-bit codes in a byte, the low one comes first.
enum class Format : int { kFloat32, kBFloat16, kFloat16, kInt8, kInt4, kFp8, kMxfp4 };

struct Encoding {
  int bits;
  int block_rows, block_columns;  // that share a scale
  int scale_bytes;                // 4 for float32, 2 for bfloat16, 1 for a biased power of two; 0 for no scales
};

JMO_SHARED constexpr Encoding encoding(Format format) {
  switch (format) {
    case Format::kInt8:
      return {8, 1, 64, 2};
    case Format::kInt4:
      return {4, 1, 32, 2};
    case Format::kFp8:
      return {8, 128, 128, 4};
    case Format::kMxfp4:
      return {4, 1, 32, 1};
    default:
      return {8 * size_of(DType(format)), 1, kSums, 0};
  }
}

JMO_SHARED constexpr bool is_packed(Format format) { return encoding(format).scale_bytes != 0; }

// Calls `body` with the format as a constant, so that a template can be chosen by it.
template <int kCandidate = 0, class Body>
void with_format(Format format, Body body) {
  if (int(format) == kCandidate) return body(std::integral_constant<Format, Format(kCandidate)>{});
  if constexpr (kCandidate < int(Format::kMxfp4)) with_format<kCandidate + 1>(format, body);
}

// The value of a packed code, which is in the low bits. FP8 and MXFP4 codes are moved into a float16, where they come
// out smaller by a power of two that Row::scale makes up for.
template <Format kFormat>
JMO_SHARED float code_value(uint32_t code) {
  if (kFormat == Format::kInt8) return from_bits(0x4b000000 | ((code & 0xff) ^ 0x80)) - (0x1p23f + 0x80);
  if (kFormat == Format::kInt4) return from_bits(0x4b000000 | ((code & 0xf) ^ 0x8)) - (0x1p23f + 0x8);
  if (kFormat == Format::kFp8) return from_float16((code & 0x80) << 8 | (code & 0x7f) << 7);
  return from_float16((code & 0x8) << 12 | (code & 0x7) << 9);
}

// One row of a matrix.
struct Row {
  const char* codes;
  const char* scales;

  template <Format kFormat>
  JMO_SHARED const char* codes_at(size_t column) const {
    return codes + column * encoding(kFormat).bits / 8;
  }

  template <Format kFormat>
  JMO_SHARED static size_t block(size_t column) {
    return column / encoding(kFormat).block_columns;
  }

  template <Format kFormat>
  JMO_SHARED float scale(size_t block) const {
    if (!is_packed(kFormat)) return 1;
    if (kFormat == Format::kFp8) return read_as_float(DType::kFloat32, scales, block) * 0x1p8f;
    if (kFormat != Format::kMxfp4) return read_as_float(DType::kBFloat16, scales, block);
    const uint32_t exponent = uint8_t(scales[block]) + 14;
    return from_bits((exponent < 255 ? exponent : 255) << 23);
  }

  // The plain statement of what every kernel's decode step computes.
  template <Format kFormat>
  JMO_SHARED float weight(size_t column) const {
    if (!is_packed(kFormat)) return read_as_float(DType(kFormat), codes, column);
    const uint32_t byte = uint8_t(*codes_at<kFormat>(column));
    return code_value<kFormat>(byte >> column * encoding(kFormat).bits % 8) * scale<kFormat>(block<kFormat>(column));
  }
};

}  // namespace jmo
