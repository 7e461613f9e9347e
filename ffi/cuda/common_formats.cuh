// The formats for which the kernels of tiles have code of their own.
#pragma once

#include "cuda/cells.cuh"

namespace jmo {

// Finding its way through a format is half of a warp's work, unless the format is a constant. These are those of
// `quantize` and of most GGUF files.
struct CommonFormat {
  Format format;
  bool int8;
};

__host__ __device__ constexpr CommonFormat common_format(int index) {
  using enum Code;
  constexpr Number kNone = Number::kNone, kF16 = Number::kFloat16, kBf16 = Number::kBFloat16, kI8 = Number::kInt8;
  constexpr CommonFormat kFormats[] = {
      {{kUint8, true, 128, 6, kBf16}, true},            // int8
      {{kUint4, true, 8, 5, kBf16}, true},              // int4
      {{kUint8, true, 128, 5, kF16}, true},             // Q8_0
      {{kUint4, true, 0, 5, kI8, kI8, kF16}, true},     // Q4_K
      {{kUint5, true, 0, 5, kI8, kI8, kF16}, true},     // Q5_K
      {{kUint6, true, 32, 4, kI8, kNone, kF16}, true},  // Q6_K
      {{kE2m1, true, 12, 5, Number::kE8m0}, true},      // MXFP4
      {{kUint4, true, 8, 5, kBf16}, false},
      {{kE2m1, true, 12, 5, Number::kE8m0}, false},
      {{kBFloat16, true}, false},  // a router
  };
  return kFormats[index];
}
constexpr int kCommonFormats = 10;

// Calls `body(format_of, index)`. For a common format both are constants. For another, the index is kCommonFormats.
template <int kIndex = 0, class Body>
__device__ __forceinline__ void with_format(Format format, bool int8, Body body) {
  if constexpr (kIndex < kCommonFormats) {
    constexpr bool kInt8 = common_format(kIndex).int8;
    const auto own = [] {
      constexpr Format kFormat = common_format(kIndex).format;
      return kFormat;
    };
    if (bits_as<uint32_t>(format) != bits_as<uint32_t>(own()) || (int8 && is_integer(own().code)) != kInt8) {
      return with_format<kIndex + 1>(format, int8, body);
    }
    body(own, std::integral_constant<int, kIndex>{});
  } else {
    body([=] { return unknown(format); }, std::integral_constant<int, kIndex>{});
  }
}

// Inside with_format: calls `integers(code, columns of a step)` if the format meets x in int8, or else `floats(code)`.
template <int kIndex, class Floats, class Integers>
__device__ __forceinline__ void with_product(Format format, bool int8, Floats floats, Integers integers) {
  if constexpr (kIndex == kCommonFormats) {
    if (int8 && is_integer(format.code)) return with_integer_steps(format, integers);
    with_code(format.code, floats);
  } else if constexpr (constexpr CommonFormat kOwn = common_format(kIndex); kOwn.int8) {
    integers(CodeConstant<kOwn.format.code>{},
             std::integral_constant<int, kOwn.format.group_shift == 4 ? 16 : kBlockColumns>{});
  } else {
    floats(CodeConstant<kOwn.format.code>{});
  }
}

}  // namespace jmo
