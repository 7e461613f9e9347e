// Between float32 and the packed formats.
#pragma once

#include "formats/record.h"
#include "formats/tensor.h"

namespace jmo {

// Packs a matrix as int8 or int4. Each row of `codes` and `scales` covers the columns rounded up to whole blocks.
// Returns false if a weight is not finite.
bool quantize(const Tensor& tensor, int bits, uint8_t* codes, uint16_t* scales);

// Writes all of a matrix's weights.
void dequantize(const Matrix& matrix, float* to);

}  // namespace jmo
