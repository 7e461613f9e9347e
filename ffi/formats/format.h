// How a matrix is stored: in rows of plain floats, or in tiles, which hold every packed format; see formats/tiles.h.
#pragma once

#include "formats/codes.h"

namespace jmo {

constexpr int kTileRows = 16, kCellColumns = 256, kChunkColumns = 64, kLineBytes = 4 * kTileRows, kSegments = 8;

// weight = fmaf(scale, the code's value, -minimum), which is what each file format's own library computes.
struct Format {
  Code code : 5;
  uint32_t tiled : 1;
  uint32_t zero : 8;         // subtracted from an integer code, after its table if it has one
  uint32_t group_shift : 4;  // 2 ** this many columns share a scale and a minimum
  Number scale : 4, minimum : 4;
  Number factor : 4;         // for each row of a cell: one multiplies its scales, and another its minimums
  uint32_t zero_points : 1;  // A minimum is to be multiplied by its scale.
  uint32_t unused_ : 1;      // Always zero, since formats are compared and cached by their bits.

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
  // As they lie in memory, for constant expressions.
  JMO_SHARED constexpr uint32_t bits() const {
    return uint32_t(code) | tiled << 5 | zero << 6 | group_shift << 14 | uint32_t(scale) << 18 |
           uint32_t(minimum) << 22 | uint32_t(factor) << 26 | zero_points << 30;
  }
  JMO_SHARED constexpr DType dtype() const { return DType(code); }  // of a plain matrix
  JMO_SHARED constexpr bool has_minimums() const { return minimum != Number::kNone; }
};
static_assert(sizeof(Format) == sizeof(uint32_t));

template <class T>
JMO_SHARED T load(const void* from) {
#ifdef __CUDA_ARCH__
  return *static_cast<const T*>(from);
#else
  T value;
  memcpy(&value, from, sizeof value);
  return value;
#endif
}

}  // namespace jmo
