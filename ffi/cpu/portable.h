// Vectors in plain C++, which compilers turn into NEON on Arm. Its namespace keeps each file's copy apart.
#pragma once

#include "cpu/cells.h"

namespace jmo {
namespace {

struct PortableLanes : Lanes<4> {
  static Floats all(float value) { return Floats{value, value, value, value}; }

  static Floats fma(Floats a, Floats b, Floats c) {
    return Floats{fmaf(a[0], b[0], c[0]), fmaf(a[1], b[1], c[1]), fmaf(a[2], b[2], c[2]), fmaf(a[3], b[3], c[3])};
  }

  static Ints signed_bytes(const void* from) {
    const auto* bytes = static_cast<const int8_t*>(from);
    return Ints{bytes[0], bytes[1], bytes[2], bytes[3]};
  }

  template <Code kCode>
  static Floats decode(const void* from) {
    Floats values;
    for (int i = 0; i < kWidth; ++i) {
      values[i] = kCode == Code::kE4m3 ? from_float16(e4m3_as_float16(static_cast<const uint8_t*>(from)[i]))
                                       : read_as_float(DType(kCode), from, i);
    }
    return values;
  }

  __attribute__((noinline)) static Words look_up(const Table& table, Words codes) {
    Bytes values;
    for (int i = 0; i < 16; ++i) values[i] = table.value[Bytes(codes)[i]];
    return Words(values);
  }

  static Words look_up_nibbles(const Table& table, Words bytes) { return look_up(table, Words(Bytes(bytes) & 15)); }

  static Bytes negate_where(Uints bytes, Uints signs, int bit) {
    const uint8_t mask = 1 << bit;
    return (Bytes(signs) & mask) != 0 ? -Bytes(bytes) : Bytes(bytes);
  }

  static constexpr Lookup kLastLookup = Lookup::kLoads;

  template <class Layout, Lookup>
  struct Entries {
    const char* cell;

    void read(size_t row, size_t line, Uints (&to)[4]) const {
      const Uints low = Layout::template line<Uints>(cell + 4 * row, line);
      const Uints high = Layout::template high_bytes<Uints>(cell + 4 * row, line);
      const uint32_t* codebook = Layout::entries();
      for (int i = 0; i < 4; ++i) {
        const Uints index = (low >> 8 * i & 0xffu) | (high >> 8 * i & 0xffu) << 8;
        to[i] = Uints{codebook[index[0]], codebook[index[1]], codebook[index[2]], codebook[index[3]]};
      }
    }
  };
};

}  // namespace
}  // namespace jmo
