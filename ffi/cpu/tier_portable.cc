// For any processor.
#include "cpu/integer_cells.h"
#include "cpu/kernels.h"
#include "cpu/portable.h"

namespace jmo {
namespace {

struct Portable : PortableLanes {
  static constexpr int kTokens = 4;

  static float sum(Floats v) { return (v[0] + v[2]) + (v[1] + v[3]); }

  static void fold(float (*sums)[kSums], float* out) {
    for (int r = 0; r < 4; ++r) {
      for (int half = kSums / 2; half; half /= 2) {
        for (int i = 0; i < half; ++i) sums[r][i] += sums[r][i + half];
      }
      out[r] = sums[r][0];
    }
  }
};

__attribute__((noinline)) PortableLanes::Ints dot_of_bytes(PortableLanes::Ints values, int32_t x) {
  PortableLanes::Ints sums{};
  for (int shift = 0; shift < 32; shift += 8) sums += (values >> shift & 0xff) * int8_t(x >> shift);
  return sums;
}

struct PortableIntegers : PortableLanes {
  static constexpr int kTokens = 1;

  template <Code>
  struct Dot {
    static constexpr int kOffset = 0;
    Ints sums{};

    void add(Words values, int32_t x, int, bool) { sums += dot_of_bytes(Ints(values), x); }
    Ints total() const { return sums; }
  };
};

}  // namespace

void project_portable_integers(const Matrix& matrix, int first, int rows, const Int8Cell* const* x, float* const* out,
                               int tokens, Lookup lookup) {
  IntegerCells<PortableIntegers>::project(matrix, first, rows, x, out, tokens, lookup);
}

const Kernels* make_portable_kernels(ProjectIntegers* integers, const Lookups& lookups) {
  return new VectorKernels<Portable>(integers, lookups);
}

}  // namespace jmo
