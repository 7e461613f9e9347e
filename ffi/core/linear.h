// The arguments of a dense layer: y = x times the transposed matrix, whose columns are a multiple of kSums.
#pragma once

#include "core/record.h"

namespace jmo {

struct Linear {
  Matrix matrix;
  int tokens;
  DType x_dtype, y_dtype;
  const void* x;
  void* y;
};

}  // namespace jmo
