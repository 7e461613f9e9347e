// What the CPU's float and integer kernels for tiles share. Only the tiers' own files include this.
#pragma once

#include "cpu/tiers.h"

namespace jmo {

// Rows of a tile, one to a lane.
template <int kRows>
struct Lanes {
  static constexpr int kWidth = kRows, kSlices = kTileRows / kRows;
  typedef float Floats __attribute__((vector_size(4 * kRows)));
  typedef int32_t Ints __attribute__((vector_size(4 * kRows)));
  typedef uint32_t Uints __attribute__((vector_size(4 * kRows)));
  typedef uint64_t Words __attribute__((vector_size(4 * kRows)));
  typedef uint16_t Halves __attribute__((vector_size(2 * kRows)));
  typedef uint8_t Bytes __attribute__((vector_size(4 * kRows)));
};

// The values of a quad's codes, plus Format::zero, as the bytes of each lane. L has look_up(table, codes).
template <class L, Code kCode>
JMO_SHARED typename L::Words read_values(const char* chunk, int slice, unsigned quad) {
  const auto codes = read_quad<kCode, typename L::Words>(chunk + 4 * slice * L::kWidth, quad);
  if constexpr (has_table(kCode)) {
    static constexpr Table kTable = traits_of(kCode).table;
    return L::look_up(kTable, codes);
  }
  return codes;
}

// Calls `body(read)`, where `read(index)` gives a vector of a plane's numbers. L has decode<code> and signed_bytes.
template <class L, class Body>
JMO_SHARED void with_numbers(Number kind, const char* plane, Body body) {
  using Floats = typename L::Floats;
  const auto floats = [](typename L::Ints whole) { return __builtin_convertvector(whole, Floats); };
  const auto bytes = [=](int index) { return L::signed_bytes(plane + index); };
  const auto words = [=](int line, unsigned index) {
    return load<typename L::Uints>(plane + line * kLineBytes + index % kTileRows * 4);
  };
  const auto odd = [=](Number own, unsigned index) {
    const unsigned group = index / kTileRows;
    return floats(typename L::Ints(odd_number(own, words(odd_line(own, group), index), group)));
  };
  switch (kind) {
    case Number::kEnd:
    case Number::kNone:
      return body([](int) { return L::all(1); });
    case Number::kFloat32:
      return body([=](int index) { return load<Floats>(plane + 4 * index); });
    case Number::kBFloat16:
      return body([=](int index) { return L::template decode<Code::kBFloat16>(plane + 2 * index); });
    case Number::kFloat16:
      return body([=](int index) { return L::template decode<Code::kFloat16>(plane + 2 * index); });
    case Number::kInt8:
      return body([=](int index) { return floats(bytes(index)); });
    case Number::kE4m3:
      return body([=](int index) { return L::template decode<Code::kE4m3>(plane + index) * 256.f; });
    case Number::kE8m0:
      return body([=](int index) { return Floats((bytes(index) & 255) << 23 | ((bytes(index) == 0) & 1 << 22)); });
    case Number::kLowNibble:
      return body([=](int index) { return floats(bytes(index) & 15); });
    case Number::kHighNibble:
      return body([=](int index) { return floats(bytes(index) >> 4 & 15); });
    case Number::kSharedFloat32:
      return body([=](int index) { return L::all(load<float>(plane + index / kTileRows * 4)); });
    case Number::kOddNibble:
      return body([=](int index) { return odd(Number::kOddNibble, index); });
    case Number::kOddTriple:
      return body([=](int index) { return odd(Number::kOddTriple, index); });
    case Number::kOddTopNibble:
      return body([=](int index) { return odd(Number::kOddTopNibble, index); });
    case Number::kSpreadFloat16:
      return body([=](int index) {
        const auto halves =
            __builtin_convertvector(spread_float16(words(0, index), words(1, index)), typename L::Halves);
        return L::template decode<Code::kFloat16>(&halves);
      });
  }
}

// A cell with its numbers as floats, and the memory that is to be fetched while it is multiplied.
struct OpenCell : Cell {
  alignas(64) float scale[kMostGroups][kTileRows], minimum[kMostGroups][kTileRows];
  const char* ahead;
  int group_count, scales_at, minimums_at, factors_at;
  float unit;

  JMO_SHARED void set_columns(int count) {
    columns = count, group_count = groups();
    scales_at = scales_offset(), minimums_at = minimums_offset(), factors_at = factors_offset();
  }

  // Cell::read_scales, in vectors.
  template <class L>
  JMO_SHARED void open() {
    using Floats = typename L::Floats;
    const int count = group_count;
    const bool has_minimums = format.has_minimums(), zero_points = format.zero_points;
    for (int row = 0; row < kTileRows; row += L::kWidth) {
      const auto own = [=](float* numbers) -> Floats& { return *reinterpret_cast<Floats*>(numbers + row); };
      Floats factor[2] = {};
      with_numbers<L>(format.factor, start + factors_at, [&](auto read) {
        factor[0] = read(row) * unit;
        if (has_minimums) factor[1] = read(kTileRows + row);
      });
      with_numbers<L>(format.scale, start + scales_at, [&](auto read) {
#pragma GCC unroll 2
        for (int g = 0; g < count; ++g) own(scale[g]) = read(g * kTileRows + row) * factor[0];
      });
      if (!has_minimums) continue;
      with_numbers<L>(format.minimum, start + minimums_at, [&](auto read) {
#pragma GCC unroll 2
        for (int g = 0; g < count; ++g)
          own(minimum[g]) = read(g * kTileRows + row) * (zero_points ? own(scale[g]) : factor[1]);
      });
    }
  }
};

using TileSums = float (*)[kTileRows];  // by token

// Fetches enough lines for each kColumns of one slice that the next cells arrive at the pace of the arithmetic.
template <Code kCode, int kColumns, int kSlices>
JMO_SHARED void fetch_ahead(const char*& ahead) {
  constexpr int kBytes = (eighths_of(kCode) + 8 + has_codebook(kCode)) * kColumns * kTileRows / 64 / kSlices;
#pragma GCC unroll 32
  for (int line = 0; line < kBytes; line += 64) __builtin_prefetch(ahead + line, 0, 2);
  ahead += kBytes;
}

// Runs the order of formats/tiles.h. `multiply(cell, column, sums)` adds a cell's product to every token's sums.
template <class L, class Multiply>
JMO_SHARED void project_cells(const Matrix& matrix, int first, int rows, float* const* out, int tokens,
                              Multiply multiply) {
  constexpr int kAheadBytes = 8192;
  const Tile top = matrix.tile(first / kTileRows);
  const int segment = segment_columns(matrix.columns), step = top.cell_columns(), cell_bytes = top.cell_bytes();
  const char* const last = top.start + matrix.bytes(rows) - cell_bytes;
  for (int line = 0; line < kAheadBytes; line += 64) __builtin_prefetch(top.start + line, 0, 2);
  OpenCell cell;
  cell.format = matrix.format, cell.start = top.start, cell.columns = 0, cell.unit = unit_of(matrix.format.code);
  for (int r = 0; r < rows; r += kTileRows) {
    alignas(64) float total[kTokensAtOnce][kTileRows], sums[kTokensAtOnce][kTileRows];
    for (int t = 0; t < tokens; ++t) memset(total[t], 0, sizeof *total), memset(sums[t], 0, sizeof *sums);
    for (int column = 0, segment_end = segment; column < matrix.columns; column += step) {
      const int columns = matrix.columns - column < step ? matrix.columns - column : step;
      if (columns != cell.columns) cell.set_columns(columns);
      cell.ahead = cell.start + kAheadBytes < last ? cell.start + kAheadBytes : last;
      cell.template open<L>();
      multiply(cell, column, sums);
      cell.start += cell.columns == step ? cell_bytes : cell.bytes();
      if (column + step < segment_end && column + step < matrix.columns) continue;
      segment_end += segment;
      for (int t = 0; t < tokens; ++t) {
        for (int i = 0; i < kTileRows; ++i) total[t][i] += sums[t][i], sums[t][i] = 0;
      }
    }
    for (int t = 0; t < tokens; ++t) {
      for (int i = 0; matrix.bias && i < kTileRows; ++i) total[t][i] += matrix.bias[first + r + i];
      memcpy(out[t] + r, total[t], sizeof *total);
    }
  }
}

template <class Floats>
JMO_SHARED void add_to(float* sums, Floats product) {
  product += load<Floats>(sums);
  memcpy(sums, &product, sizeof product);
}

}  // namespace jmo
