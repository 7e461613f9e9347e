// Conversions and the exponential, against their definitions.
#include "base/arithmetic.h"

#include <cmath>

#include "formats/activation.h"
#include "tests/harness.h"

namespace jmo::test {
namespace {

struct Half {
  DType dtype;
  int fraction_bits, bias;

  uint16_t infinity() const { return 0x7fff >> fraction_bits << fraction_bits; }
  // Takes infinity for the next power of two, which is how rounding treats it.
  double magnitude(uint16_t bits) const {
    const int exponent = (bits & 0x7fff) >> fraction_bits, fraction = bits & ((1 << fraction_bits) - 1);
    if (!exponent) return std::ldexp(fraction, 1 - bias - fraction_bits);
    return std::ldexp(fraction + (1 << fraction_bits), exponent - bias - fraction_bits);
  }
  float widen(uint16_t bits) const { return read_as_float(dtype, &bits, 0); }
  uint16_t round(float value) const {
    uint16_t bits[2];
    write_rounded(dtype, bits, 0, value);
    return bits[0];
  }
};

constexpr Half kHalves[] = {{DType::kFloat16, 10, 15}, {DType::kBFloat16, 7, 127}};

TEST(every_half_widens_exactly_and_rounds_back) {
  for (const Half& half : kHalves) {
    for (int bits = 0; bits < 65536; ++bits) {
      const float value = half.widen(bits);
      if ((bits & 0x7fff) > half.infinity()) {
        CHECK(std::isnan(value) && std::isnan(half.widen(half.round(value))), bits);
        continue;
      }
      CHECK(std::abs(value) == ((bits & 0x7fff) == half.infinity() ? INFINITY : half.magnitude(bits)), bits);
      CHECK(std::signbit(value) == (bits >= 0x8000), bits);
      CHECK(half.round(value) == bits, bits);
    }
  }
}

TEST(rounding_between_any_two_halves_is_to_nearest_and_ties_to_even) {
  for (const Half& half : kHalves) {
    for (int low = 0; low < half.infinity(); ++low) {
      const float middle = (half.magnitude(low) + half.magnitude(low + 1)) / 2;
      for (const int sign : {0, 0x8000}) {
        const auto round = [&](float value) { return half.round(sign ? -value : value) ^ sign; };
        CHECK(round(std::nextafter(middle, 0.f)) == low, low);
        CHECK(round(middle) == low + low % 2, low);
        CHECK(round(std::nextafter(middle, INFINITY)) == low + 1, low);
      }
    }
  }
}

TEST(rounding_overflows_to_infinity_and_keeps_any_nan) {
  for (const Half& half : kHalves) {
    CHECK(half.round(0x1.fffffep127f) == half.infinity());
    for (const uint32_t nan : {0x7f800001u, 0x7fffffffu, 0xff800001u, 0xffffffffu}) {
      CHECK(std::isnan(half.widen(half.round(from_bits(nan)))), nan);
    }
  }
}

TEST(exponential_is_as_close_as_its_argument_allows) {
  CHECK(exponential(0) == 1);
  for (float x = -87; x < 87; x += 0.00137f) {
    CHECK(std::abs(exponential(x) / std::exp(double(x)) - 1) < (3 + std::abs(x)) * 0x1p-23, x);
  }
}

TEST(exponential_saturates_without_overflow) {
  for (const float x : {88.f, 1e4f, 3e38f, INFINITY}) {
    CHECK(exponential(x) == 0x1p126f && exponential(-x) == 0x1p-126f, x);
  }
}

TEST(activation_passes_nan_on_even_when_it_clamps) {
  Activation clamped;
  clamped.limit = 7;
  const Activation soft{.function = Activation::Function::kSoftCapped, .gate_cap = 4, .up_cap = 25};
  for (const Activation& activation : {Activation{}, clamped, soft}) {
    CHECK(std::isnan(activation(NAN, 1)) && std::isnan(activation(1, NAN)));
  }
}

}  // namespace
}  // namespace jmo::test
