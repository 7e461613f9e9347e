// An array as the user has it.
#pragma once

#include <memory>

#include "base/arithmetic.h"
#include "base/file.h"

namespace jmo {

// A strided matrix in memory or in a file. A bias is one row.
struct Tensor {
  DType dtype;
  int rows, columns;
  int64_t row_stride, column_stride;  // in elements, and not negative
  std::shared_ptr<File> file;         // or null
  int64_t start;                      // an offset in the file, or else an address

  bool has_layout(DType as, int to_rows, int to_columns) const;
  // From its first element to the end of its last.
  size_t span_bytes() const { return ((rows - 1) * row_stride + (columns - 1) * column_stride + 1) * size_of(dtype); }
  // Writes a dense matrix, which is at least as large, converting and padding with zeros.
  void pack(DType as, int to_rows, int to_columns, char* to) const;
  // The dense matrix: where it lies if it is one in memory, and otherwise a copy.
  std::shared_ptr<const char[]> dense(DType as) const;
};

}  // namespace jmo
