#include "core/tensor.h"

#include <algorithm>
#include <cstring>

#include "core/error.h"

namespace jmo {
namespace {

bool has_layout(const Tensor& tensor, DType dtype, int rows, int columns) {
  return tensor.dtype == dtype && tensor.rows == rows && tensor.columns == columns && tensor.column_stride == 1 &&
         tensor.row_stride == columns;
}

void convert_rows(const Tensor& tensor, const char* from, DType dtype, int columns, char* to) {
  if (tensor.dtype == dtype && (tensor.column_stride == 1 || tensor.columns == 1)) {
    const size_t size = size_of(dtype);
    for (int64_t r = 0; r < tensor.rows; ++r) {
      std::memcpy(to + r * columns * size, from + r * tensor.row_stride * size, tensor.columns * size);
    }
    return;
  }
  // In strips of columns, so that a transposed source stays in cache.
  const int strip = tensor.column_stride == 1 ? tensor.columns : 32;
  for (int left = 0; left < tensor.columns; left += strip) {
    for (int64_t r = 0; r < tensor.rows; ++r) {
      for (int c = left; c < std::min(left + strip, tensor.columns); ++c) {
        const float value = read_as_float(tensor.dtype, from, r * tensor.row_stride + c * tensor.column_stride);
        write_rounded(dtype, to, r * columns + c, value);
      }
    }
  }
}

}  // namespace

void Tensor::pack(DType as, int to_rows, int to_columns, char* to) const {
  const bool copyable = dtype == as && (column_stride == 1 || columns == 1);
  if (rows > to_rows || columns > to_columns || (!copyable && (dtype == DType::kByte || as == DType::kByte))) {
    throw Error("a tensor of ", rows, " x ", columns, " does not fit its place in the record");
  }
  const size_t bytes = size_t(to_rows) * to_columns * size_of(as);
  if (file && has_layout(*this, as, to_rows, to_columns)) return file->read(to, start, bytes);
  if (rows != to_rows || columns != to_columns) std::memset(to, 0, bytes);
  if (!file) return convert_rows(*this, reinterpret_cast<const char*>(start), as, to_columns, to);
  const size_t span = ((rows - 1) * row_stride + (columns - 1) * column_stride + 1) * size_of(dtype);
  const std::unique_ptr<char[]> raw(new char[span]);
  file->read(raw.get(), start, span);
  convert_rows(*this, raw.get(), as, to_columns, to);
}

bool PartSource::verbatim(const Shape& shape, int part) const {
  return weights.file && !is_packed(shape.format) && !shape.biases && weights.start % size_of(weights.dtype) == 0 &&
         has_layout(weights, DType(shape.format), shape.rows(part), shape.columns(part));
}

void PartSource::pack(const Shape& shape, int part, char* to) const {
  const Matrix matrix = shape.matrix(part, to);
  std::memset(to + matrix.code_bytes(), 0, shape.part_bytes(part) - matrix.code_bytes());
  if (const int size = encoding(shape.format).scale_bytes) {
    weights.pack(DType::kByte, matrix.rows, matrix.row_bytes(), to);
    const DType dtype = size == 4 ? DType::kFloat32 : size == 2 ? DType::kBFloat16 : DType::kByte;
    scales.value().pack(dtype, matrix.scale_rows(), matrix.scale_columns(), to + matrix.code_bytes());
  } else {
    weights.pack(DType(shape.format), matrix.rows, matrix.columns, to);
  }
  if (bias) bias->pack(DType::kFloat32, 1, matrix.rows, to + shape.bias_offset(part));
}

void pack_record(const Shape& shape, const ExpertSource& source, char* record) {
  for (int part = 0; part < kParts; ++part) source[part].pack(shape, part, record + shape.part_offset(part));
}

}  // namespace jmo
