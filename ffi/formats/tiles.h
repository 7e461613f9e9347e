// The one layout of packed weights, on every processor, and the order in which their products are summed.
//
// A tile is 16 rows, cut into cells of up to 256 columns. A cell holds its codes, in chunks of 64 columns; then its
// scales and its minimums, as [groups, 16]; then its factors. Rows are innermost throughout, so that a vector's lanes,
// an AMX tile's columns and a warp's threads are rows, and no sum has to cross them.
//
// A quad is four columns of a row, whose codes unpack to the bytes of one word. Integer codes have a plane of 2, 4 or 8
// low bits and perhaps one of 1 or 2 high bits. A chunk's plane of b bits is 2b lines of a word for each row: quad q is
// in line q % 2b, shifted by q / 2b * b. Float codes lie column by column. formats/codebooks.h has the
// layout of the codes that are indices.
//
// A row's columns are cut into at most kSegments segments of whole cells. A segment's sum starts at zero and takes its
// cells' products in order, and the result starts at zero and takes the segments' sums in order. A cell's product is:
//  - with float activations, (s0 + s1) + (s2 + s3), where s[q % 4] takes the columns of quad q by fmaf;
//  - with int8 ones, a sum that takes add_step() for each 32 columns, or each 16 if the groups are of 16. The integers
//    in it are exact, so any instruction may add them in any order.
#pragma once

#include <algorithm>

#include "formats/codebooks.h"

namespace jmo {

constexpr int kMostGroups = kCellColumns / 16;

JMO_SHARED constexpr int segment_columns(int columns) {
  return (columns + kSegments * kCellColumns - 1) / (kSegments * kCellColumns) * kCellColumns;
}

template <class T, int kCount>
struct __attribute__((may_alias, aligned(sizeof(T) * kCount < 16 ? sizeof(T) * kCount : 16))) Several {
  T at[kCount];
};

// Of kOddNibble, kOddTriple or kOddTopNibble: the line that has a group's, and what it stands for.
JMO_SHARED constexpr int odd_line(Number kind, unsigned group) {
  return kind == Number::kOddTopNibble ? group : group / 8;
}
template <class Word>
JMO_SHARED Word odd_number(Number kind, Word word, unsigned group) {
  const Word bits =
      word >> (kind == Number::kOddTopNibble ? 28 : group % 8 * 4) & (kind == Number::kOddTriple ? 7u : 15u);
  return bits + bits + 1u;
}

// Bits 2i and 2i + 1 of a kSpreadFloat16 are the top ones of nibble i in the scales' first and second line.
template <class Word>
JMO_SHARED Word spread_float16(Word first, Word second) {
  Word bits = (first >> 3 & 0x11111111u) | (second >> 2 & 0x22222222u);
  bits = (bits | bits >> 2) & 0x0f0f0f0fu;
  bits = (bits | bits >> 4) & 0x00ff00ffu;
  return (bits | bits >> 8) & 0xffffu;
}

JMO_SHARED constexpr int plane_bytes(Number kind, int groups) {
  return kind == Number::kSharedFloat32 ? kTileRows : groups * bits_of(kind) * (kTileRows / 8);
}

// kCount neighbouring rows' numbers, from row `row` of group `group`.
template <int kCount>
JMO_SHARED void read_numbers(Number kind, const char* plane, int group, int row, float* to) {
  const int index = group * kTileRows + row;
  if (kind == Number::kSharedFloat32) {
    for (int i = 0; i < kCount; ++i) to[i] = load<float>(plane + 4 * group);
  } else if (kind == Number::kFloat32) {
    const auto words = load<Several<float, kCount>>(plane + 4 * index);
    for (int i = 0; i < kCount; ++i) to[i] = words.at[i];
  } else if (kind == Number::kBFloat16) {
    const auto halves = load<Several<uint16_t, kCount>>(plane + 2 * index);
    for (int i = 0; i < kCount; ++i) to[i] = from_bits(uint32_t(halves.at[i]) << 16);
  } else if (kind == Number::kFloat16) {
    const auto halves = load<Several<uint16_t, kCount>>(plane + 2 * index);
    for (int i = 0; i < kCount; ++i) to[i] = from_float16(halves.at[i]);
  } else if (kind == Number::kOddNibble || kind == Number::kOddTriple || kind == Number::kOddTopNibble) {
    const auto words = load<Several<uint32_t, kCount>>(plane + odd_line(kind, group) * kLineBytes + 4 * row);
    for (int i = 0; i < kCount; ++i) to[i] = from_bits(0x4b000000 | odd_number(kind, words.at[i], group)) - 0x1p23f;
  } else if (kind == Number::kSpreadFloat16) {
    const auto first = load<Several<uint32_t, kCount>>(plane + 4 * row);
    const auto second = load<Several<uint32_t, kCount>>(plane + kLineBytes + 4 * row);
    for (int i = 0; i < kCount; ++i) to[i] = from_float16(spread_float16(first.at[i], second.at[i]));
  } else {
    const auto bytes = load<Several<uint8_t, kCount>>(plane + index);
    if (kind == Number::kInt8) {
      for (int i = 0; i < kCount; ++i) to[i] = int8_t(bytes.at[i]);
    } else if (kind == Number::kE4m3) {
      for (int i = 0; i < kCount; ++i) to[i] = from_float16(e4m3_as_float16(bytes.at[i])) * 256.f;
    } else if (kind == Number::kE8m0) {
      for (int i = 0; i < kCount; ++i) to[i] = from_bits(bytes.at[i] ? uint32_t(bytes.at[i]) << 23 : 1u << 22);
    } else {
      for (int i = 0; i < kCount; ++i) to[i] = kind == Number::kLowNibble ? bytes.at[i] & 15 : bytes.at[i] >> 4;
    }
  }
}

struct Cell {
  Format format;
  int columns;
  const char* start;

  JMO_SHARED int groups() const {
    return format.scale == Number::kNone ? 0 : ((columns - 1) >> format.group_shift) + 1;
  }
  JMO_SHARED int scales_offset() const { return unsigned(columns) / 4 * eighths_of(format.code); }
  JMO_SHARED int scales_end() const { return scales_offset() + plane_bytes(format.scale, groups()); }
  JMO_SHARED int minimums_offset() const {
    return format.minimum == Number::kHighNibble ? scales_offset() : scales_end();
  }
  JMO_SHARED int minimums_end() const { return scales_end() + plane_bytes(format.minimum, groups()); }
  JMO_SHARED int factors_offset() const {
    return format.factor == Number::kSpreadFloat16 ? scales_offset() : minimums_end();
  }
  JMO_SHARED int bytes() const { return minimums_end() + plane_bytes(format.factor, 1 + format.has_minimums()); }

  // Those of kCount neighbouring rows, for every `step`th group from `first` to before `end`. A group's go to
  // [group - first][16]. `minimums` is left alone if the format has none.
  template <int kCount>
  JMO_SHARED void read_scales(int first, int end, int step, int row, float* scales, float* minimums) const {
    float factor[2][kCount];
    for (int i = 0; i < kCount; ++i) factor[0][i] = factor[1][i] = 1;
    if (format.factor != Number::kNone) {
      read_numbers<kCount>(format.factor, start + factors_offset(), 0, row, factor[0]);
      if (format.has_minimums()) read_numbers<kCount>(format.factor, start + factors_offset(), 1, row, factor[1]);
    }
    const char *scale_plane = start + scales_offset(), *minimum_plane = start + minimums_offset();
    const Format own = format;
    for (int group = first; group < end; group += step) {
      Several<float, kCount> scale, minimum;
      read_numbers<kCount>(own.scale, scale_plane, group, row, scale.at);
      for (int i = 0; i < kCount; ++i) scale.at[i] *= factor[0][i] * unit_of(own.code);
      *reinterpret_cast<decltype(scale)*>(scales + (group - first) * kTileRows) = scale;
      if (!own.has_minimums()) continue;
      read_numbers<kCount>(own.minimum, minimum_plane, group, row, minimum.at);
      for (int i = 0; i < kCount; ++i) minimum.at[i] *= own.zero_points ? scale.at[i] : factor[1][i];
      *reinterpret_cast<decltype(minimum)*>(minimums + (group - first) * kTileRows) = minimum;
    }
  }
};

struct Tile {
  Format format;
  int columns;  // a multiple of kChunkColumns
  const char* start;

  JMO_SHARED int cell_columns() const { return 1 << cell_shift(format.code); }
  JMO_SHARED int cell_bytes() const { return Cell{format, cell_columns()}.bytes(); }
  // Where the cell that starts at `column` lies, or the tile ends.
  JMO_SHARED int offset(int column) const {
    const int rest = column & (cell_columns() - 1);
    return (column >> cell_shift(format.code)) * cell_bytes() + (rest ? Cell{format, rest}.bytes() : 0);
  }
  JMO_SHARED int bytes() const { return offset(columns); }
  JMO_SHARED Cell cell(int column) const {
    return {format, columns - column < cell_columns() ? columns - column : cell_columns(), start + offset(column)};
  }
};

JMO_SHARED constexpr int low_bits(Code code) { return bits_of(code) >= 8 ? 8 : bits_of(code) >= 4 ? 4 : 2; }
JMO_SHARED constexpr int chunk_bytes(Code code) { return kChunkColumns * kTileRows / 8 * bits_of(code); }

// Words is uint64_t, for two rows, or a vector of them.
template <int kBits, class Words>
JMO_SHARED Words read_plane(const char* rows, unsigned quad) {
  const Words words = load<Words>(rows + quad % (2 * kBits) * kLineBytes);
  if constexpr (kBits == 8) return words;
  return words >> (quad / (2 * kBits) * kBits) & 0x0101010101010101ull * ((1 << kBits) - 1);
}

// The codes of a chunk's quad, a byte each. `rows` points at the first wanted row's word in the chunk's first line.
template <Code kCode, class Words>
JMO_SHARED Words read_quad(const char* rows, unsigned quad) {
  constexpr int kLow = low_bits(kCode), kHigh = bits_of(kCode) - kLow;
  const Words low = read_plane<kLow, Words>(rows, quad);
  if constexpr (kHigh > 0) return low | read_plane<kHigh, Words>(rows + 2 * kLow * kLineBytes, quad) << kLow;
  return low;
}

constexpr int kRunColumns = 16;  // No group is shorter.

// The plain statement of what every kernel decodes: a row's weights from `column`, a multiple of kRunColumns.
JMO_SHARED void read_run(const Tile& tile, int row, int column, float* to) {
  const int within = column & (tile.cell_columns() - 1);
  const Cell cell = tile.cell(column - within);
  float scale = 1, minimum = 0;
  const int group = within >> tile.format.group_shift;
  if (cell.groups()) cell.read_scales<1>(group, group + 1, 1, row, &scale, &minimum);
  with_code(tile.format.code, [&](auto code) {
    constexpr Code kCode = decltype(code)::value;
    [[maybe_unused]] const char* chunk = cell.start + within / kChunkColumns * chunk_bytes(kCode);
    [[maybe_unused]] uint32_t quad = 0;
    for (int i = 0; i < kRunColumns; ++i) {
      [[maybe_unused]] const int at = within % kChunkColumns + i;
      float value;
      if constexpr (has_codebook(kCode)) {
        if (i % 4 == 0) quad = CodebookCell<kCode>::values(cell.start + 4 * row, (within + i) / 4);
        value = int(quad >> i % 4 * 8 & 0xff) - int(tile.format.zero);
      } else if constexpr (is_integer(kCode)) {
        uint32_t byte = read_quad<kCode, uint64_t>(chunk + row / 2 * 8, at / 4) >> (row % 2 * 32 + i % 4 * 8) & 0xff;
        if constexpr (has_table(kCode)) {
          constexpr Table kTable = traits_of(kCode).table;
          byte = kTable.value[byte];
        }
        value = int(byte) - int(tile.format.zero);
      } else if constexpr (kCode == Code::kE4m3) {
        value = from_float16(e4m3_as_float16(chunk[at * kTileRows + row]));
      } else {
        value = read_as_float(DType(kCode), chunk, at * kTileRows + row);
      }
      to[i] = fmaf(scale, value, -minimum);
    }
  });
}

// The most that a cell of some matrices takes: as it is stored, and for its scales and minimums as floats.
struct CellSizes {
  int stored = 0, scales = 0;
  int fewest_columns = kCellColumns;
  int codebook = 0;  // the bytes of the largest

  void include(Format format) {
    const Cell cell{format, 1 << cell_shift(format.code)};
    const int floats = cell.groups() * kTileRows * (1 + format.has_minimums());
    if (cell.bytes() > stored) stored = cell.bytes();
    if (4 * floats > scales) scales = 4 * floats;
    if (has_codebook(format.code)) codebook = std::max(codebook, 4 * traits_of(format.code).book.entries());
    if (cell.columns < fewest_columns) fewest_columns = cell.columns;
  }
};

}  // namespace jmo
