// Compiled with -mavx512bw -mfma -mf16c.
#ifdef __x86_64__
#include "cpu/avx512.h"
#include "cpu/kernels.h"

namespace jmo {
namespace {

struct Avx512 : Avx512Lanes {
  static constexpr int kTokens = 6;

  static float sum(Floats v) { return _mm512_reduce_add_ps(v); }

  static void fold(float (*sums)[kSums], float* out) {
    const auto sixteen = [&](int r) {
      const auto pair = [&](int i) { return load<Floats>(sums[r] + i) + load<Floats>(sums[r] + i + 32); };
      return pair(0) + pair(16);
    };
    fold_sixteens({sixteen(0), sixteen(1), sixteen(2), sixteen(3)}, out);
  }

  // Each step halves the sums per row and doubles the rows per vector, until each quarter holds one row.
  static void fold_sixteens(const __m512 (&row)[4], float* out) {
    const auto eights = [](__m512 a, __m512 b) {
      return _mm512_shuffle_f32x4(a, b, 0x44) + _mm512_shuffle_f32x4(a, b, 0xee);
    };
    const __m512 low = eights(row[0], row[1]), high = eights(row[2], row[3]);
    const __m512 fours = _mm512_shuffle_f32x4(low, high, 0x88) + _mm512_shuffle_f32x4(low, high, 0xdd);
    const __m512 twos = fours + _mm512_permute_ps(fours, 0x4e), ones = twos + _mm512_permute_ps(twos, 0xb1);
    _mm_storeu_ps(out, _mm512_castps512_ps128(_mm512_maskz_compress_ps(0x1111, ones)));
  }
};

class Avx512Kernels final : public VectorKernels<Avx512> {
 public:
  using VectorKernels::VectorKernels;

  bool has_bfloat16() const override { return __builtin_cpu_supports("avx512bf16"); }

  // Four rows stay in the first-level cache while the tokens pass, and meanwhile the next four are fetched.
  void project_bfloat16(const Matrix& matrix, int first, int rows, const char* const* x, float* const* out,
                        int tokens) const override {
    const int tiles = (tokens + Avx512::kTokens - 1) / Avx512::kTokens, last = first + rows - 1;
    const size_t row_bytes = matrix.columns * sizeof(uint16_t), step = 4 * 64 / tiles;
    for (int r = first; r <= last; r += 4) {
      const char* row[4];
      for (int i = 0; i < 4; ++i) row[i] = matrix.start + (r + i < last ? r + i : last) * row_bytes;
      const char* next = row[0] + 4 * row_bytes;
      for (int tile = 0; tile < tiles; ++tile, next += step * row_bytes / 64) {
        const int from = tile * tokens / tiles, count = (tile + 1) * tokens / tiles - from;
        multiply<Avx512::kTokens>(row, row_bytes, next, step, x + from, out + from, r - first, count);
      }
      for (int i = 0; matrix.bias && i < 4 * tokens; ++i) out[i / 4][r - first + i % 4] += matrix.bias[r + i % 4];
    }
  }

 private:
  template <int kTokens>
  __attribute__((target("avx512bf16"))) static void multiply(const char* const (&row)[4], size_t row_bytes,
                                                             const char* next, size_t step, const char* const* x,
                                                             float* const* out, int column, int count) {
    if constexpr (kTokens > 1) {
      if (count < kTokens) return multiply<kTokens - 1>(row, row_bytes, next, step, x, out, column, count);
    }
    __m512 sum[kTokens][4];
#pragma GCC unroll 32
    for (int i = 0; i < 4 * kTokens; ++i) sum[i / 4][i % 4] = _mm512_setzero_ps();
    for (size_t at = 0; at < row_bytes; at += 64, next += step) {
      for (size_t line = 0; line < step; line += 64) __builtin_prefetch(next + line, 0, 2);
      __m512i weight[4];
#pragma GCC unroll 4
      for (int r = 0; r < 4; ++r) weight[r] = _mm512_loadu_si512(row[r] + at);
#pragma GCC unroll 8
      for (int t = 0; t < kTokens; ++t) {
        const __m512i value = _mm512_loadu_si512(x[t] + at);
#pragma GCC unroll 4
        for (int r = 0; r < 4; ++r) sum[t][r] = _mm512_dpbf16_ps(sum[t][r], __m512bh(weight[r]), __m512bh(value));
      }
    }
#pragma GCC unroll 8
    for (int t = 0; t < kTokens; ++t)
      Avx512::fold_sixteens({sum[t][0], sum[t][1], sum[t][2], sum[t][3]}, out[t] + column);
  }
};

}  // namespace

const Kernels* make_avx512_kernels(ProjectIntegers* integers, const Lookups& lookups) {
  return new Avx512Kernels(integers, lookups);
}

}  // namespace jmo
#endif
