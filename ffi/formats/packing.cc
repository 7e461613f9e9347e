#include "formats/packing.h"

#include <algorithm>
#include <bit>

namespace jmo {
namespace {

constexpr int kSharedRows = 128;  // that have one Number::kSharedFloat32

int parts_of(int size, int step) { return (size + step - 1) / step; }

// The inverse of read_plane, for one row. The plane takes the bits from `lowest`.
template <int kBits>
void write_plane(const uint8_t* codes, int lowest, char* to) {
  for (int line = 0; line < 2 * kBits; ++line) {
    uint32_t word = 0;
    for (int place = 0; place < 8 / kBits; ++place) {
      const uint32_t quad = load<uint32_t>(codes + 4 * (line + place * 2 * kBits));
      word |= (quad >> lowest & 0x01010101u * ((1 << kBits) - 1)) << place * kBits;
    }
    memcpy(to + line * kLineBytes, &word, sizeof word);
  }
}

DType dtype_of(Number number) {
  if (number == Number::kBFloat16 || number == Number::kFloat16) return DType(int(number) - 1);
  return number == Number::kFloat32 || number == Number::kSharedFloat32 ? DType::kFloat32 : DType::kByte;
}

// A source's arrays in memory.
class SourceReader {
 public:
  SourceReader(const PartSource& source, int rows, int columns)
      : packing_(source.packing), format_(packing_.format), rows_(rows), columns_(columns) {
    const bool floats = packing_.order == CodeOrder::kFloats;
    const auto shape = floats ? std::array{rows, columns} : packing_.code_shape(rows, columns);
    weights_ = checked(source.weights, floats ? format_.dtype() : DType::kByte, shape);
    stride_ = shape[1];
    if (auto scale_shape = packing_.scale_shape(rows, columns)) {
      if (source.scales.value().columns == 1) (*scale_shape)[1] = 1;  // for a whole row
      groups_ = (*scale_shape)[1];
      scales_ = checked(*source.scales, dtype_of(format_.scale), *scale_shape);
      if (format_.zero_points) zeros_ = checked(source.zeros.value(), DType::kByte, *scale_shape);
    }
    if (source.factor) factor_ = load<float>(checked(*source.factor, DType::kFloat32, {1, 1}).get());
  }

  // The cell's first row and column are `top` and `left`.
  void fill(CellWriter& to, int top, int left) const {
    const int rows = std::min(kTileRows, rows_ - top), columns = std::min(to.cell.columns, columns_ - left);
    for (int r = 0; r < rows && columns > 0; ++r) {
      read_codes(to, r, top + r, left, columns);
      if (scales_) read_scales(to, r, top + r, left, columns);
    }
    if (format_.factor == Number::kSharedFloat32) to.set_factor(0, 0, factor_);
  }

 private:
  static std::shared_ptr<const char[]> checked(const Tensor& tensor, DType dtype, std::array<int, 2> shape) {
    if (tensor.rows != shape[0] || tensor.columns != shape[1]) {
      throw Error("a tensor of ", tensor.rows, " x ", tensor.columns, " is not of ", shape[0], " x ", shape[1]);
    }
    return tensor.dense(dtype);
  }

  template <class T>
  void read_floats(CellWriter& to, int r, int64_t row, int left, int columns) const {
    char* cell = const_cast<char*>(to.cell.start);
    for (int c = 0; c < columns; ++c) {
      memcpy(cell + (c * kTileRows + r) * sizeof(T), &weights_[(row * stride_ + left + c) * sizeof(T)], sizeof(T));
    }
  }

  void read_codes(CellWriter& to, int r, int64_t row, int left, int columns) const {
    const auto* bytes = reinterpret_cast<const uint8_t*>(weights_.get());
    uint8_t* __restrict codes = to.codes(r);
    const int bits = bits_of(format_.code);
    const uint8_t sign = packing_.order == CodeOrder::kSignedRows ? format_.zero : 0;
    if (bits == 32) return read_floats<uint32_t>(to, r, row, left, columns);
    if (bits == 16) return read_floats<uint16_t>(to, r, row, left, columns);
    if (format_.code == Code::kE4m3) return read_floats<uint8_t>(to, r, row, left, columns);
    if (const GgufType& type = packing_.gguf; packing_.read_block) {
      const uint8_t* block = bytes + row * stride_ + left / type.columns * type.bytes;
      for (int c = 0; c < columns; c += type.columns, block += type.bytes) packing_.read_block(block, to, r, c);
    } else if (packing_.order == CodeOrder::kAwq) {  // A word has eight rows: the even ones, then the odd.
      const int nibble = row % 2 * 4 + row % 8 / 2, shift = nibble % 2 * 4;
      const uint8_t* first = bytes + left * stride_ + row / 8 * 4 + nibble / 2;
      for (int c = 0; c < columns; ++c) codes[c] = first[c * stride_] >> shift & 15;
    } else if (packing_.order == CodeOrder::kGptq) {
      const int each = 32 / bits;
      for (int c = 0; c < columns; c += each) {
        uint32_t word = load<uint32_t>(bytes + (left + c) / each * stride_ + 4 * row);
        for (int i = 0; i < each; ++i, word >>= bits) codes[c + i] = word & ((1 << bits) - 1);
      }
    } else if (const uint8_t* from = bytes + row * stride_ + left * bits / 8; bits == 8) {
      for (int c = 0; c < columns; ++c) codes[c] = from[c] ^ sign;
    } else {
      for (int c = 0; c < columns / 2; ++c)
        codes[2 * c] = (from[c] & 15) ^ sign, codes[2 * c + 1] = from[c] >> 4 ^ sign;
      if (columns % 2) codes[columns - 1] = (from[columns / 2] & 15) ^ sign;
    }
  }

  void read_scales(CellWriter& to, int r, int64_t row, int left, int columns) const {
    const bool shared = format_.scale == Number::kSharedFloat32;
    const int size = bits_of(format_.scale) / 8, shift = format_.group_shift;
    for (int group = 0; group << shift < columns; ++group) {
      const int64_t at = (shared ? row / kSharedRows : row) * groups_ + std::min((left >> shift) + group, groups_ - 1);
      if (shared) to.set_scale(group, 0, load<float>(&scales_[4 * at]));
      if (size == 4) to.set_scale(r, group, load<float>(&scales_[4 * at]));
      if (size == 2) to.set_scale(r, group, load<uint16_t>(&scales_[2 * at]));
      if (size == 1) to.set_scale(r, group, scales_[at]);
      if (zeros_) to.set_minimum<int8_t>(r, group, uint8_t(zeros_[at]) - format_.zero);
    }
  }

  const Packing& packing_;
  const Format format_;
  const int rows_, columns_;
  int64_t stride_;
  int groups_ = 0;
  std::shared_ptr<const char[]> weights_, scales_, zeros_;
  float factor_ = 1;
};

}  // namespace

CellWriter::CellWriter(Format format, int columns, char* start)
    : cell{format, columns, start},
      scales_(start + cell.scales_offset()),
      minimums_(start + cell.minimums_offset()),
      factors_(start + cell.factors_offset()) {
  memset(start, 0, cell.bytes());
  if (!has_codebook(format.code)) memset(codes_, has_table(format.code) ? 0 : format.zero, sizeof codes_);
}

void CellWriter::finish() {
  if (!is_integer(cell.format.code) || has_codebook(cell.format.code)) return;
  with_code<kIntegerCodes & ~kCodebookCodes>(cell.format.code, [&](auto code) {
    constexpr int kLow = low_bits(code()), kHigh = bits_of(code()) - kLow;
    char* chunk = const_cast<char*>(cell.start);
    for (int column = 0; column < cell.columns; column += kChunkColumns, chunk += chunk_bytes(code())) {
      for (int row = 0; row < kTileRows; ++row) {
        write_plane<kLow>(codes_[row] + column, 0, chunk + 4 * row);
        if constexpr (kHigh > 0)
          write_plane<kHigh>(codes_[row] + column, kLow, chunk + 2 * kLow * kLineBytes + 4 * row);
      }
    }
  });
}

Packing Packing::named(const std::string& name, int group, DType scale_dtype, bool zeros) {
  const NamedPacking named = packing_named(name);
  Packing packing{named.format, named.order, named.gguf};
  Format& format = packing.format;
  if (named.order == CodeOrder::kBlocks) {
    packing.read_block = has_codebook(format.code) ? find_codebook_reader(format.code) : find_block_reader(name);
  }
  if (!named.is_grouped()) return packing;
  if (!std::has_single_bit(unsigned(group)) || group < 4 * bits_of(format.code) || group > kCellColumns) {
    throw Error("weights packed as ", name, " cannot have groups of ", group);
  }
  format.group_shift = std::countr_zero(unsigned(group));
  format.scale = Number(int(scale_dtype) + 1);
  if (zeros) format.minimum = Number::kInt8, format.zero_points = true;
  return packing;
}

int Packing::row_step() const { return order == CodeOrder::kAwq ? 8 : 1; }

int Packing::column_step() const { return order == CodeOrder::kGptq ? 32 / bits_of(format.code) : gguf.columns; }

std::array<int, 2> Packing::code_shape(int rows, int columns) const {
  if (read_block) return {rows, columns / gguf.columns * gguf.bytes};
  if (order == CodeOrder::kGptq) return {columns / column_step(), 4 * rows};
  if (order == CodeOrder::kAwq) return {columns, rows / 2};
  return {rows, parts_of(columns * bits_of(format.code), 8)};
}

std::optional<std::array<int, 2>> Packing::scale_shape(int rows, int columns) const {
  if (read_block || order == CodeOrder::kFloats) return {};
  return {{format.scale == Number::kSharedFloat32 ? parts_of(rows, kSharedRows) : rows,
           parts_of(columns, 1 << format.group_shift)}};
}

void PartSource::write(int rows, int columns, const Matrix& to) const {
  if (to.format != packing.format) throw Error("a matrix is not in its layer's format");
  if (!to.format.tiled) return weights.pack(to.format.dtype(), to.rows, to.columns, const_cast<char*>(to.start));
  if (has_codebook(to.format.code) && to.columns % kCellColumns) throw Error("a codebook's cells cannot be short");
  const SourceReader reader(*this, rows, columns);
  for (int top = 0; top < to.rows; top += kTileRows) {
    const Tile tile = to.tile(top / kTileRows);
    for (int left = 0; left < to.columns; left += tile.cell_columns()) {
      const Cell cell = tile.cell(left);
      CellWriter writer(cell.format, cell.columns, const_cast<char*>(cell.start));
      reader.fill(writer, top, left);
      writer.finish();
    }
  }
}

void PartSource::write_bias(const Shape& shape, const Kind& kind, int part, char* to) const {
  const Matrix matrix = shape.matrix(part, kind, to);
  const size_t bytes = matrix.bytes(matrix.rows);
  memset(to + bytes, 0, kind.part_bytes(part) - bytes);
  if (bias) bias->pack(DType::kFloat32, 1, matrix.rows, to + bytes);
}

void PartSource::pack(const Shape& shape, const Kind& kind, int part, char* to) const {
  if (part < shape.first_part()) return;
  write(part == kDown ? shape.hidden : kind.width, part == kDown ? kind.width : shape.hidden,
        shape.matrix(part, kind, to));
  write_bias(shape, kind, part, to);
}

void pack_record(const Shape& shape, const Kind& kind, const ExpertSource& source, char* record) {
  for (int part = 0; part < kParts; ++part) source[part].pack(shape, kind, part, record + kind.offset[part]);
}

}  // namespace jmo
