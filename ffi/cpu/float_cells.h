// Tiles times float activations, over a vector type V as in cpu/kernels.h.
#pragma once

#include "cpu/codebook_cells.h"

namespace jmo {

template <class V>
class FloatCells {
 public:
  static void project(const Matrix& matrix, int first, int rows, const float* const* x, float* const* out, int tokens) {
    project_cells<V>(matrix, first, rows, out, tokens, [&](const OpenCell& cell, int column, TileSums sums) {
      alignas(64) Weights weights;
      Unfolded unfolded;
      const bool unfolds = has_codebook(cell.format.code);
      if (unfolds) unfolded.fill<V, Lookup::kLoads>(cell);
      const char* codes = unfolds ? unfolded.codes : cell.start;
      with_code<kStoredCodes & ~kCodebookCodes>(unfolds ? Code::kUint8 : cell.format.code, [&](auto code) {
        tokens == 1 ? stream<code()>(cell, codes, x[0] + column, sums[0]) : expand<code()>(cell, codes, weights);
      });
      for (int done = 0; tokens > 1 && done < tokens; done += kTokens) {
        multiply<kTokens>(weights, cell.columns, x + done, column, tokens - done, sums + done);
      }
    });
  }

 private:
  using Floats = typename V::Floats;
  using Ints = typename V::Ints;
  using Weights = float[kCellColumns][kTileRows];
  static constexpr int kTokens = V::kSlices > 2 ? 3 : 6 * V::kWidth / 8;  // twelve sums

  // Calls `use(column, quad % 4, weights)` for each column of one slice, in order.
  template <Code kCode, class Use>
  JMO_SHARED static void decode(const OpenCell& cell, const char* codes, int slice, const char*& ahead, Use use) {
    const int row = slice * V::kWidth;
    const uint8_t zero = cell.format.zero;
    for (int column = 0; column < cell.columns; column += kRunColumns) {
      fetch_ahead<kCode, kRunColumns, V::kSlices>(ahead);
      const int group = column >> cell.format.group_shift;
      Floats scale{}, offset = -Floats{};
      if (is_integer(kCode) || kCode == Code::kE4m3) scale = load<Floats>(cell.scale[group] + row);
      if (cell.format.has_minimums()) offset = -load<Floats>(cell.minimum[group] + row);
#pragma GCC unroll 4
      for (unsigned quad = 0; quad < 4; ++quad) {
        Ints values{};
        if constexpr (is_integer(kCode)) {
          const char* chunk = codes + unsigned(column) / kChunkColumns * chunk_bytes(kCode);
          const auto bytes =
              typename V::Bytes(read_values<V, kCode>(chunk, slice, unsigned(column) / 16 % 4 * 4 + quad));
          values = Ints(bytes - zero);
        }
#pragma GCC unroll 4
        for (int i = 0; i < 4; ++i) {
          const int at = column + 4 * quad + i;
          if constexpr (is_integer(kCode)) {
            use(at, quad, V::fma(scale, __builtin_convertvector(values << (24 - 8 * i) >> 24, Floats), offset));
          } else {
            const Floats value = V::template decode<kCode>(codes + (at * kTileRows + row) * (bits_of(kCode) / 8));
            use(at, quad, kCode == Code::kE4m3 ? scale * value : value);
          }
        }
      }
    }
  }

  // One token: each weight is used as it is decoded.
  template <Code kCode>
  static void stream(const OpenCell& cell, const char* codes, const float* x, float* sums) {
    const char* ahead = cell.ahead;
    for (int slice = 0; slice < V::kSlices; ++slice) {
      Floats sum[4] = {};
      decode<kCode>(cell, codes, slice, ahead, [&](int column, int phase, Floats weight) {
        sum[phase] = V::fma(weight, V::all(x[column]), sum[phase]);
      });
      add_to(sums + slice * V::kWidth, (sum[0] + sum[1]) + (sum[2] + sum[3]));
    }
  }

  template <Code kCode>
  static void expand(const OpenCell& cell, const char* codes, Weights& weights) {
    const char* ahead = cell.ahead;
    for (int slice = 0; slice < V::kSlices; ++slice) {
      decode<kCode>(cell, codes, slice, ahead, [&](int column, int, Floats weight) {
        *reinterpret_cast<Floats*>(weights[column] + slice * V::kWidth) = weight;
      });
    }
  }

  // The first kCount tokens, or all if there are fewer.
  template <int kCount>
  static void multiply(const Weights& weights, int columns, const float* const* x, int first, int tokens,
                       TileSums sums) {
    if constexpr (kCount > 1) {
      if (tokens < kCount) return multiply<kCount - 1>(weights, columns, x, first, tokens, sums);
    }
    constexpr int kVectors = kCount * V::kSlices;
    Floats phases[4][kVectors];
    for (int phase = 0; phase < 4; ++phase) {
      Floats sum[kVectors] = {};
      for (int64_t quad = 4 * phase; quad < columns; quad += 16) {
#pragma GCC unroll 1
        for (int64_t column = quad; column < quad + 4; ++column) {
#pragma GCC unroll 32
          for (int i = 0; i < kVectors; ++i) {
            const Floats weight = load<Floats>(weights[column] + i % V::kSlices * V::kWidth);
            sum[i] = V::fma(weight, V::all(x[i / V::kSlices][first + column]), sum[i]);
          }
        }
      }
#pragma GCC unroll 32
      for (int i = 0; i < kVectors; ++i) phases[phase][i] = sum[i];
    }
    for (int i = 0; i < kVectors; ++i) {
      add_to(sums[0] + i * V::kWidth, (phases[0][i] + phases[1][i]) + (phases[2][i] + phases[3][i]));
    }
  }
};

}  // namespace jmo
