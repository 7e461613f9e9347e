#include "formats/tensor.h"

#include <algorithm>
#include <cstring>

#include "base/error.h"

namespace jmo {
namespace {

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

bool Tensor::has_layout(DType as, int to_rows, int to_columns) const {
  return dtype == as && rows == to_rows && columns == to_columns && column_stride == 1 && row_stride == columns;
}

void Tensor::pack(DType as, int to_rows, int to_columns, char* to) const {
  const bool copyable = dtype == as && (column_stride == 1 || columns == 1);
  if (rows > to_rows || columns > to_columns || (!copyable && (dtype == DType::kByte || as == DType::kByte))) {
    throw Error("a tensor of ", rows, " x ", columns, " does not fit its place in the record");
  }
  const size_t bytes = size_t(to_rows) * to_columns * size_of(as);
  if (file && has_layout(as, to_rows, to_columns)) return file->read(to, start, bytes);
  if (rows != to_rows || columns != to_columns) std::memset(to, 0, bytes);
  if (!file) return convert_rows(*this, reinterpret_cast<const char*>(start), as, to_columns, to);
  const std::unique_ptr<char[]> raw(new char[span_bytes()]);
  file->read(raw.get(), start, span_bytes());
  convert_rows(*this, raw.get(), as, to_columns, to);
}

std::shared_ptr<const char[]> Tensor::dense(DType as) const {
  if (!file && has_layout(as, rows, columns)) return {std::shared_ptr<void>(), reinterpret_cast<const char*>(start)};
  const std::shared_ptr<char[]> copy(new char[size_t(rows) * columns * size_of(as)]);
  pack(as, rows, columns, copy.get());
  return copy;
}

}  // namespace jmo
