// Dispatch from a matrix's format, which is data, to code that was compiled for that format.
#pragma once

#include "cuda/cells.cuh"
#include "formats/packings.h"

namespace jmo {

// A format's bits, and in the one that it leaves unused, whether it meets x in int8.
JMO_SHARED constexpr uint32_t format_key(uint32_t bits, bool int8) { return bits | uint32_t(int8) << 31; }

// The formats that get code of their own. Working out offsets and shifts from a format is half of a warp's work, unless
// the format is a compile-time constant. So every packing with a fixed format has code for int8 activations. All but
// GGUF's blocks, which take int8 by default, also have code for float activations.
struct CommonFormats {
  static constexpr int kFirstTried = 2;  // int4 and int8, which with_format tests first

  struct Entry {
    Format format;
    bool int8;
    uint32_t key;
  } at[2 * kPackings] = {};  // after the first few, in the order of their keys
  int count = 0;
  CodeSet other_floats = 0, other_integers = 0;  // the codes of the formats that are left

  constexpr CommonFormats() {
    add(packing_named("int4").format, true), add(packing_named("int8").format, true);
    for (int index = 0; index < kPackings; ++index) {
      const NamedPacking packing = packing_at(index);
      const Format format = packing.format;
      if (packing.is_grouped()) {
        other_floats |= only(format.code), other_integers |= only(format.code) & kIntegerCodes;
        continue;
      }
      if (is_integer(format.code)) add(format, true);
      if (packing.order != CodeOrder::kBlocks) add(format, false);
      if (!has(format_key(format.bits(), false))) other_floats |= only(format.code);
    }
  }

  constexpr bool has(uint32_t key) const {
    for (int i = 0; i < count; ++i) {
      if (at[i].key == key) return true;
    }
    return false;
  }

  constexpr void add(Format format, bool int8) {
    const uint32_t key = format_key(format.bits(), int8);
    if (has(key)) return;
    int place = count++;
    for (; place > kFirstTried && at[place - 1].key > key; --place) at[place] = at[place - 1];
    at[place] = {format, int8, key};
  }
};

constexpr CommonFormats kCommonFormats;

// What with_format passes to its body: a CommonFormat, which is known at compile time, or an OtherFormat, which is not.
// Both have `format()`; `kInt8`, whether x is quantized to int8; and `with_constants(body)`, which calls `body(code)`,
// or with kInt8 `body(code, columns of a step)`.
template <int kIndex>
struct CommonFormat {
  static constexpr bool kInt8 = kCommonFormats.at[kIndex].int8;
  static constexpr Code kCode = kCommonFormats.at[kIndex].format.code;
  static constexpr int kStep = kCommonFormats.at[kIndex].format.group_shift == 4 ? 16 : kBlockColumns;

  __device__ __forceinline__ static Format format() {
    constexpr Format kFormat = kCommonFormats.at[kIndex].format;
    return kFormat;
  }
  static constexpr bool kCopiesCodebook = has_codebook(kCode);
  template <class Body>
  __device__ __forceinline__ static void with_constants(Body body) {
    if constexpr (kInt8) {
      body(CodeConstant<kCode>{}, std::integral_constant<int, kStep>{});
    } else {
      body(CodeConstant<kCode>{});
    }
  }
};

template <bool kMeetsInt8>
struct OtherFormat {
  static constexpr bool kInt8 = kMeetsInt8, kCopiesCodebook = false;
  Format given;

  // With int8 activations, only grouped packings get here. Clearing the fields that those never use lets the compiler
  // drop most branches.
  __device__ __forceinline__ Format format() const {
    Format own = unknown(given);
    if constexpr (kInt8) {
      static_assert(int(Number::kFloat32) < 4 && int(Number::kBFloat16) < 4 && int(Number::kFloat16) < 4);
      own.scale = Number(int(own.scale) & 3), own.factor = Number::kNone;
      own.minimum = own.zero_points ? Number::kInt8 : Number::kNone;
    }
    return own;
  }
  template <class Body>
  __device__ __forceinline__ void with_constants(Body body) const {
    constexpr CodeSet kCodes = kInt8 ? kCommonFormats.other_integers : kCommonFormats.other_floats;
    const Format own = format();
    if constexpr (kInt8) {
      with_integer_steps<kCodes>(own.code, own, body);
    } else {
      with_code<kCodes>(own.code, body);
    }
  }
};

// A binary search, unrolled at compile time. Returns whether it found the key.
template <int kFirst, int kEnd, class Body>
__device__ __forceinline__ bool with_common_format(uint32_t key, Body body) {
  constexpr int kMiddle = (kFirst + kEnd) / 2;
  constexpr uint32_t kKey = kCommonFormats.at[kMiddle].key;
  if constexpr (kMiddle > kFirst) {
    return key < kKey ? with_common_format<kFirst, kMiddle>(key, body) : with_common_format<kMiddle, kEnd>(key, body);
  } else {
    if (key != kKey) return false;
    body(CommonFormat<kFirst>{});
    return true;
  }
}

// Calls `body` with a CommonFormat or an OtherFormat. Each step of the search jumps over other formats' code, which
// misses the instruction cache and costs about 0.4 us. A switch or a long row of comparisons is laid out no better. The
// first two comparisons need no jump, so they go to the formats that `quantize` makes.
template <class Body>
__device__ __forceinline__ void with_format(Format format, bool int8_activations, Body body) {
  constexpr int kCount = kCommonFormats.count;
  constexpr uint32_t kFirstKey = kCommonFormats.at[0].key, kSecondKey = kCommonFormats.at[1].key;
  const bool int8 = int8_activations && is_integer(format.code);
  const uint32_t key = unknown(format_key(bits_as<uint32_t>(format), int8));
  if (key == kFirstKey) {
    body(CommonFormat<0>{});
  } else if (key == kSecondKey) {
    body(CommonFormat<1>{});
  } else if (!with_common_format<CommonFormats::kFirstTried, kCount>(key, body)) {
    int8 ? body(OtherFormat<true>{format}) : body(OtherFormat<false>{format});
  }
}

}  // namespace jmo
