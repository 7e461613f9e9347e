// Activations in int8, for products with integer codes. Every processor makes and uses them by these functions.
#pragma once

#include "formats/tiles.h"

namespace jmo {

constexpr int kBlockColumns = 32;  // that share a scale

// One token's values for the columns of a cell.
struct alignas(16) Int8Cell {
  int8_t codes[kCellColumns];
  float scales[kCellColumns / kBlockColumns];
  float sums[kCellColumns / kBlockColumns], half_sums[2 * kCellColumns / kBlockColumns];  // of the codes

  template <int kStepColumns>
  JMO_SHARED float sum(int step) const {
    return kStepColumns == kBlockColumns ? sums[step] : half_sums[step];
  }
};

// The bits of a value's magnitude. They order as the magnitudes do, and a NaN's are the largest.
JMO_SHARED int32_t magnitude(float value) { return to_bits(value) & 0x7fffffff; }

// A block whose values are not all finite has a scale of NaN, which reaches every product with it.
struct BlockScale {
  float scale, inverse;

  JMO_SHARED explicit BlockScale(int32_t largest_magnitude) {
    const float largest = from_bits(largest_magnitude);
    scale = largest < INFINITY ? largest * (1.f / 127) : NAN;
    inverse = largest < INFINITY && largest > 0x1p-100f ? 127.f / largest : 0.f;
  }

  // Rounds to nearest, ties to even.
  JMO_SHARED int8_t code(float value) const { return code_bits(value); }
  JMO_SHARED uint32_t code_bits(float value) const { return to_bits(value * inverse + 0x1.8p23f); }  // in the low byte
};

// Calls `body` with an integer code and the columns of a format's steps, as constants.
template <CodeSet kCodes, class Body>
JMO_SHARED void with_integer_steps(Code code, Format format, Body body) {
  with_code<kCodes>(code, [&](auto constant) {
    constexpr int kSteps = traits_of(decltype(constant)::value).steps;
    if constexpr (kSteps & 16) {
      if (format.group_shift == 4) return body(constant, std::integral_constant<int, 16>{});
    }
    if constexpr (kSteps & kBlockColumns) {
      if (format.group_shift > 4) return body(constant, std::integral_constant<int, kBlockColumns>{});
    }
    refuse_code(code);
  });
}

// Adds one step's columns to a cell's product. `dot` is the sum of the codes' values times the activations' codes, and
// `x_sum` that of the latter. T is float or a vector of rows.
template <bool kHasMinimums, class T, class Fma>
JMO_SHARED T add_step(T product, T dot, T scale, T minimum, float x_scale, float x_sum, Fma fma) {
  product = fma(dot, scale * x_scale, product);
  if constexpr (kHasMinimums) product = fma(minimum, -(x_scale * x_sum) - T{}, product);
  return product;
}

}  // namespace jmo
