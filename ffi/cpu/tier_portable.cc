// Plain C++ for any processor. Compilers turn it into NEON on Arm.
#include "cpu/tiled_kernels.h"

namespace jmo {
namespace {

struct Portable {
  static constexpr int kWidth = 4, kTokens = 4;
  float lane[kWidth];

  static Portable zero() { return {}; }
  static Portable all(float value) { return {{value, value, value, value}}; }
  float sum() const { return (lane[0] + lane[2]) + (lane[1] + lane[3]); }
  static Portable load(const float* from) { return decode<Format::kFloat32>(from, 1); }
  void store(float* to) const { memcpy(to, lane, sizeof lane); }

  static Portable fma(Portable a, Portable b, Portable c) {
    for (int i = 0; i < kWidth; ++i) c.lane[i] = fmaf(a.lane[i], b.lane[i], c.lane[i]);
    return c;
  }

  template <Format kFormat>
  static Portable decode(const void* from, float scale) {
    constexpr int kBits = encoding(kFormat).bits;
    Portable v;
    for (int i = 0; i < kWidth; ++i) {
      v.lane[i] = is_packed(kFormat)
                      ? code_value<kFormat>(static_cast<const uint8_t*>(from)[i * kBits / 8] >> i * kBits % 8) * scale
                      : read_as_float(DType(kFormat), from, i);
    }
    return v;
  }

  static void fold(float (*sums)[kSums], float* out) {
    for (int r = 0; r < 4; ++r) {
      for (int half = kSums / 2; half; half /= 2) {
        for (int i = 0; i < half; ++i) sums[r][i] += sums[r][i + half];
      }
      out[r] = sums[r][0];
    }
  }
};

}  // namespace

const Kernels& portable_kernels() {
  static const TiledKernels<Portable> kernels;
  return kernels;
}

}  // namespace jmo
