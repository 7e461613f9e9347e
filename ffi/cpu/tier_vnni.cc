// The integer kernels of AVX-512 VNNI and of AMX. Compiled with the flags of tier_avx512.cc and -mavx512vnni.
#ifdef __x86_64__
#include "cpu/avx512.h"
#include "cpu/integer_cells.h"
#include "cpu/permuted_codebooks.h"
#include "cpu/tiers.h"

namespace jmo {
namespace {

struct Vnni : Avx512Lanes {
  static constexpr int kTokens = 6;
  static constexpr Lookup kLastLookup = Lookup::kPermutes;

  static Uints select(uint32_t mask, Uints a, Uints b) {
    return Uints(_mm512_ternarylogic_epi32(__m512i(a), __m512i(b), _mm512_set1_epi32(mask), 0xe4));
  }

  // Some processors have VNNI without VBMI, so the compiler must not be free to use that elsewhere.
  static Bytes permute(Bytes indices, Bytes table) {
    Bytes found;
    asm("vpermb %2, %1, %0" : "=v"(found) : "v"(indices), "v"(table));
    return found;
  }
  static Bytes permute(Bytes indices, Bytes first, const Bytes& second) {
    asm("vpermt2b %2, %1, %0" : "+v"(first) : "v"(indices), "m"(second));
    return first;
  }
  static Bytes take_bits(Words offsets, Uints words) {
    Bytes taken;
    asm("vpmultishiftqb %2, %1, %0" : "=v"(taken) : "v"(offsets), "v"(words));
    return taken;
  }

  template <Code>
  struct Dot {
    static constexpr int kOffset = 0;
    __m512i sums{};

    void add(Words values, int32_t x, int, bool) {
      sums = _mm512_dpbusd_epi32(sums, __m512i(values), _mm512_set1_epi32(x));
    }
    Ints total() const { return Ints(sums); }
  };
};

using Cells = IntegerCells<Vnni>;

constexpr int kAmxTokens = 16;

// Tiles 0 and 1 take sums, 2 and 3 a block of x, and 4 and 5 a block of values.
struct alignas(64) AmxLayout {
  uint8_t palette = 1, reserved[15] = {};
  uint16_t row_bytes[16] = {64, 64, kBlockColumns, kBlockColumns, 64, 64};
  uint8_t rows[16] = {kAmxTokens, kAmxTokens, kAmxTokens, kAmxTokens, kBlockColumns / 4, kBlockColumns / 4};
};

// Each block has its own scales, so its sums leave the tiles. The next two blocks are multiplied meanwhile.
__attribute__((target("amx-tile,amx-int8"))) void multiply_amx(const OpenCell& cell, const Vnni::Words* values,
                                                               const Int8Cell* x, size_t stride, TileSums sums) {
  alignas(64) Vnni::Ints dots[kCellColumns / kBlockColumns][kAmxTokens];
  Vnni::Floats product[kAmxTokens] = {};
  const float offset = -int(cell.format.zero);
  for (int column = 0; column <= cell.columns; column += kChunkColumns) {
    asm volatile("" ::: "memory");  // The intrinsics do not tell the compiler what they read and write.
    if (column < cell.columns) {
      _tile_zero(0);
      _tile_zero(1);
      _tile_loadd(2, x->codes + column, stride * sizeof *x);
      _tile_loadd(4, values + column / 4, 64);
      _tile_dpbsud(0, 2, 4);
      _tile_loadd(3, x->codes + column + kBlockColumns, stride * sizeof *x);
      _tile_loadd(5, values + (column + kBlockColumns) / 4, 64);
      _tile_dpbsud(1, 3, 5);
    }
    for (int at = column - kChunkColumns; at >= 0 && at < column; at += kBlockColumns) {
#pragma GCC unroll 16
      for (int t = 0; t < kAmxTokens; ++t) {
        product[t] =
            Cells::add_dots<kBlockColumns>(cell, at, 0, x[t * stride], dots[at / kBlockColumns][t], offset, product[t]);
      }
    }
    if (column < cell.columns) {
      _tile_stored(0, dots[column / kBlockColumns], 64);
      _tile_stored(1, dots[column / kBlockColumns + 1], 64);
    }
  }
#pragma GCC unroll 16
  for (int t = 0; t < kAmxTokens; ++t) add_to(sums[t], product[t]);
}

}  // namespace

void project_vnni_integers(const Matrix& matrix, int first, int rows, const Int8Cell* const* x, float* const* out,
                           int tokens, Lookup lookup) {
  Cells::project(matrix, first, rows, x, out, tokens, lookup);
}

__attribute__((target("amx-tile"))) void project_amx_integers(const Matrix& matrix, int first, int rows,
                                                              const Int8Cell* const* x, float* const* out, int tokens,
                                                              Lookup lookup) {
  if (tokens < kAmxTokens || matrix.format.group_shift == 4)
    return Cells::project(matrix, first, rows, x, out, tokens, lookup);
  static constexpr AmxLayout kLayout;
  _tile_loadconfig(&kLayout);
  project_cells<Vnni>(matrix, first, rows, out, tokens, [&](const OpenCell& cell, int column, TileSums sums) {
    Unfolded unfolded;
    auto* values = reinterpret_cast<Vnni::Words*>(unfolded.codes);
    const bool looks_up = has_codebook(cell.format.code);
    const char* ahead = cell.ahead;
    if (looks_up) {
      fetch_ahead<Code::kIq3s, kCellColumns, 1>(ahead);  // the largest
      Cells::unfold(cell, lookup, unfolded);
    } else {
      with_code<kStoredCodes & kIntegerCodes & ~kCodebookCodes>(cell.format.code, [&](auto code) {
        for (int chunk = 0; chunk < cell.columns / kChunkColumns; ++chunk) {
          fetch_ahead<code(), kChunkColumns, 1>(ahead);
#pragma GCC unroll 16
          for (int quad = 0; quad < 16; ++quad) {
            values[16 * chunk + quad] = read_values<Vnni, code()>(cell.start + chunk * chunk_bytes(code()), 0, quad);
          }
        }
      });
    }
    const int index = column / kCellColumns;
    int done = 0;
    for (; done + kAmxTokens <= tokens; done += kAmxTokens) {
      multiply_amx(cell, values, x[done] + index, x[1] - x[0], sums + done);
    }
    Cells::multiply(cell, looks_up ? Code::kUint7 : cell.format.code, looks_up ? unfolded.codes : cell.start, x + done,
                    index, tokens - done, sums + done);
  });
  _tile_release();
}

}  // namespace jmo
#endif
