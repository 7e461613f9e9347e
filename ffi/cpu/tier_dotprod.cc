// The integer kernel of Arm's dot products. Compiled with -march=armv8.2-a+dotprod.
#ifdef __aarch64__
#include <arm_neon.h>

#include "cpu/integer_cells.h"
#include "cpu/portable.h"
#include "cpu/tiers.h"

namespace jmo {
namespace {

struct DotProducts : PortableLanes {
  static constexpr int kTokens = 4;

  static Words look_up(const Table& table, Words codes) {
    return Words(vqtbl1q_u8(vld1q_u8(table.value), uint8x16_t(codes)));
  }

  static Words look_up_nibbles(const Table& table, Words bytes) { return look_up(table, Words(Bytes(bytes) & 15)); }

  // sdot takes both sides as signed.
  template <Code kCode>
  struct Dot {
    static constexpr int kOffset = largest_value(kCode) > 127 ? 128 : 0;
    int32x4_t sums{};

    void add(Words values, int32_t x, int, bool) {
      sums = vdotq_s32(sums, int8x16_t(Bytes(values) ^ uint8_t(kOffset)), int8x16_t(vdupq_n_s32(x)));
    }
    Ints total() const { return Ints(sums); }
  };
};

}  // namespace

void project_dotprod_integers(const Matrix& matrix, int first, int rows, const Int8Cell* const* x, float* const* out,
                              int tokens, Lookup lookup) {
  IntegerCells<DotProducts>::project(matrix, first, rows, x, out, tokens, lookup);
}

}  // namespace jmo
#endif
