// Experts as the user has them, and their conversion to records.
#pragma once

#include <array>
#include <memory>
#include <optional>

#include "core/file.h"
#include "core/record.h"

namespace jmo {

// A strided matrix in memory or in a file. A bias is one row.
struct Tensor {
  DType dtype;
  int rows, columns;
  int64_t row_stride, column_stride;  // in elements, and not negative
  std::shared_ptr<File> file;         // or null
  int64_t start;                      // an offset in the file, or else an address

  // Writes a dense matrix, which is at least as large, converting and padding with zeros.
  void pack(DType as, int to_rows, int to_columns, char* to) const;
};

struct PartSource {
  Tensor weights;  // bytes, if the format is packed
  std::optional<Tensor> bias, scales = {};

  // Whether a file holds the part byte for byte, so that it can be read with no conversion.
  bool verbatim(const Shape& shape, int part) const;
  // Writes the whole part, padding included.
  void pack(const Shape& shape, int part, char* to) const;
};

using ExpertSource = std::array<PartSource, kParts>;

void pack_record(const Shape& shape, const ExpertSource& source, char* record);

}  // namespace jmo
