#include "core/tensor.h"

#include <algorithm>
#include <cstring>

namespace jmo {
namespace {

bool has_layout(const Tensor& tensor, DType dtype, int rows, int columns) {
  return tensor.dtype == dtype && tensor.rows == rows && tensor.columns == columns && tensor.column_stride == 1 &&
         tensor.row_stride == columns;
}

void convert_rows(const Tensor& tensor, const char* from, DType dtype, int columns, char* to) {
  if (tensor.dtype == dtype && tensor.column_stride == 1) {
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

void pack_matrix(const Tensor& tensor, DType dtype, int rows, int columns, char* to) {
  const size_t bytes = size_t(rows) * columns * size_of(dtype);
  if (tensor.file && has_layout(tensor, dtype, rows, columns)) return tensor.file->read(to, tensor.start, bytes);
  if (tensor.rows != rows || tensor.columns != columns) std::memset(to, 0, bytes);
  if (!tensor.file) return convert_rows(tensor, reinterpret_cast<const char*>(tensor.start), dtype, columns, to);
  const size_t span =
      ((tensor.rows - 1) * tensor.row_stride + (tensor.columns - 1) * tensor.column_stride + 1) * size_of(tensor.dtype);
  const std::unique_ptr<char[]> raw(new char[span]);
  tensor.file->read(raw.get(), tensor.start, span);
  convert_rows(tensor, raw.get(), dtype, columns, to);
}

}  // namespace

bool PartSource::verbatim(const Shape& shape, int part) const {
  return weights.file && !shape.biases && weights.start % size_of(shape.dtype) == 0 &&
         has_layout(weights, shape.dtype, shape.rows(part), shape.columns(part));
}

void PartSource::pack(const Shape& shape, int part, char* to) const {
  pack_matrix(weights, shape.dtype, shape.rows(part), shape.columns(part), to);
  char* tail = to + shape.matrix_bytes();
  if (bias) {
    pack_matrix(*bias, DType::kFloat32, 1, shape.rows(part), tail);
  } else {
    std::memset(tail, 0, shape.part_bytes(part) - shape.matrix_bytes());
  }
}

void pack_record(const Shape& shape, const ExpertSource& source, char* record) {
  for (int part = 0; part < kParts; ++part) source[part].pack(shape, part, record + shape.part_offset(part));
}

}  // namespace jmo
