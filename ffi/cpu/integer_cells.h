// Tiles times int8 activations, over a type I that is private to a tier's file.
//
// I is a Lanes with fma and what cpu/codebook_cells.h needs; kLastLookup, up to which it has every Lookup; kTokens, how
// many share each unpacked code; and Dot<code>, which sums one step: add(values, x, quad of the step, is last), then
// total(), which is short by kOffset times the sum of x.
#pragma once

#include "cpu/codebook_cells.h"

namespace jmo {

template <class I>
class IntegerCells {
 public:
  static void project(const Matrix& matrix, int first, int rows, const Int8Cell* const* x, float* const* out,
                      int tokens, Lookup lookup) {
    project_cells<I>(matrix, first, rows, out, tokens, [&](const OpenCell& cell, int column, TileSums sums) {
      const int index = column / kCellColumns;
      if (!has_codebook(cell.format.code)) return multiply(cell, cell.format.code, cell.start, x, index, tokens, sums);
      if (tokens > 1) {
        Unfolded unfolded;
        unfold(cell, lookup, unfolded);
        return multiply(cell, Code::kUint7, unfolded.codes, x, index, tokens, sums);
      }
      with_integer_steps<kCodebookCodes>(cell.format.code, cell.format, [&](auto code, auto step) {
        with_lookup(lookup, [&](auto way) { stream<code(), step(), way()>(cell, x[0][index], sums[0]); });
      });
    });
  }

  static void unfold(const Cell& cell, Lookup lookup, Unfolded& to) {
    with_lookup(lookup, [&](auto way) { to.fill<I, way()>(cell); });
  }

  // `codes` are the cell's own, or those that it was unfolded into. `index` is that of the cell among a token's.
  static void multiply(const OpenCell& cell, Code code, const char* codes, const Int8Cell* const* x, int index,
                       int tokens, TileSums sums) {
    with_integer_steps<kIntegerCodes & ~kCodebookCodes>(code, cell.format, [&](auto constant, auto step) {
      int done = 0;
      for (; done + I::kTokens <= tokens; done += I::kTokens) {
        multiply<constant(), step(), I::kTokens>(cell, codes, x + done, index, sums + done);
      }
      for (; done < tokens; ++done) multiply<constant(), step(), 1>(cell, codes, x + done, index, sums + done);
    });
  }

  // Takes one step's integer sums for a slice into a token's product.
  template <int kStep>
  JMO_SHARED static typename I::Floats add_dots(const OpenCell& cell, int column, int row, const Int8Cell& x,
                                                typename I::Ints dots, float offset, typename I::Floats product) {
    const int group = column >> cell.format.group_shift;
    const float x_scale = x.scales[column / kBlockColumns], x_sum = x.sum<kStep>(column / kStep);
    const Floats scale = load<Floats>(cell.scale[group] + row);
    Floats dot = __builtin_convertvector(dots, Floats);
    if (offset) dot = I::fma(I::all(offset), I::all(x_sum), dot);  // exact
    if (!cell.format.has_minimums()) return add_step<false>(product, dot, scale, Floats{}, x_scale, x_sum, kFma);
    return add_step<true>(product, dot, scale, load<Floats>(cell.minimum[group] + row), x_scale, x_sum, kFma);
  }

 private:
  using Floats = typename I::Floats;
  static constexpr auto kFma = [](Floats a, Floats b, Floats c) { return I::fma(a, b, c); };

  template <Lookup kLookup = I::kLastLookup, class Body>
  JMO_SHARED static void with_lookup(Lookup lookup, Body body) {
    if constexpr (kLookup != Lookup::kLoads) {
      if (lookup < kLookup) return with_lookup<static_cast<Lookup>(int(kLookup) - 1)>(lookup, body);
    }
    body(std::integral_constant<Lookup, kLookup>{});
  }

  // One token and a codebook. The lookups keep the load ports busy, so the arithmetic costs least if it runs among
  // them.
  template <Code kCode, int kStep, Lookup kLookup>
  __attribute__((noinline)) static void stream(const OpenCell& cell, const Int8Cell& x, float* sums) {
    using Dot = typename I::template Dot<kCode>;
    constexpr int kQuads = kStep / 4;
    constexpr float kOffset = Dot::kOffset - int(uint8_t(CodebookCell<kCode>::kZeros));
    const char* ahead = cell.ahead;
    const CodebookDecoder<I, kCode, kLookup> decoder(cell.start);
#pragma GCC unroll 1
    for (size_t row = 0; row < kTileRows; row += I::kWidth) {
      Floats product{};
#pragma GCC unroll 1
      for (size_t block = 0; block < kCellColumns / kBlockColumns; ++block) {
        fetch_ahead<kCode, kBlockColumns, I::kSlices>(ahead);
        Dot dot;
        decoder.decode(row, block, [&](int quad, typename I::Words values) __attribute__((always_inline)) {
          const bool last = quad % kQuads == kQuads - 1;
          dot.add(values, load<int32_t>(x.codes + block * kBlockColumns + 4 * quad), quad % kQuads, last);
          if (!last) return;
          const size_t step = block * (kBlockColumns / kStep) + quad / kQuads;
          const Floats exact =
              I::fma(I::all(kOffset), I::all(x.sum<kStep>(step)), __builtin_convertvector(dot.total(), Floats));
          product =
              add_step<false>(product, exact, load<Floats>(cell.scale[step] + row), Floats{}, x.scales[block], 0, kFma);
          dot = {};
        });
      }
      add_to(sums + row, product);
    }
  }

  template <Code kCode, int kStep, int kTokens>
  __attribute__((noinline)) static void multiply(const OpenCell& cell, const char* codes, const Int8Cell* const* rows,
                                                 int index, TileSums sums) {
    using Dot = typename I::template Dot<kCode>;
    const float offset = Dot::kOffset - int(cell.format.zero);
    const char* ahead = cell.ahead;
    const Int8Cell* x[kTokens];
    for (int t = 0; t < kTokens; ++t) x[t] = rows[t] + index;
    for (int slice = 0; slice < I::kSlices; ++slice) {
      Floats product[kTokens] = {};
      const char* chunk = codes;
      for (int first = 0; first < cell.columns; first += kChunkColumns, chunk += chunk_bytes(kCode)) {
#pragma GCC unroll 4
        for (int step = 0; step < kChunkColumns; step += kStep) {
          if (step % kBlockColumns == 0) fetch_ahead<kCode, kBlockColumns, I::kSlices>(ahead);
          Dot dot[kTokens];
#pragma GCC unroll 8
          for (int quad = 0; quad < kStep / 4; ++quad) {
            const auto values = read_values<I, kCode>(chunk, slice, step / 4 + quad);
#pragma GCC unroll 8
            for (int t = 0; t < kTokens; ++t) {
              dot[t].add(values, load<int32_t>(x[t]->codes + first + step + 4 * quad), quad, quad == kStep / 4 - 1);
            }
          }
#pragma GCC unroll 8
          for (int t = 0; t < kTokens; ++t) {
            product[t] =
                add_dots<kStep>(cell, first + step, slice * I::kWidth, *x[t], dot[t].total(), offset, product[t]);
          }
        }
      }
#pragma GCC unroll 8
      for (int t = 0; t < kTokens; ++t) add_to(sums[t] + slice * I::kWidth, product[t]);
    }
  }
};

}  // namespace jmo
