// A row's product with x, by one thread: the plain statement of the orders in base/arithmetic.h and formats/tiles.h.
// Every kernel must give its bits.
#pragma once

#include "formats/int8_activations.h"
#include "formats/record.h"

namespace jmo {

JMO_SHARED float plain_product(const Matrix& matrix, int row, const float* x) {
  float sums[kSums] = {};
  for (int c = 0; c < matrix.columns; ++c)
    sums[c % kSums] = fmaf(read_as_float(matrix.format.dtype(), matrix.row(row), c), x[c], sums[c % kSums]);
  for (int i = 0, half = kSums / 2; half;) {
    sums[i] += sums[i + half];
    if (++i == half) i = 0, half /= 2;
  }
  return sums[0];
}

JMO_SHARED float float_product(const Cell& cell, int row, const float* x) {
  float sums[4] = {}, run[kRunColumns];
  for (int first = 0; first < cell.columns; first += kRunColumns) {
    read_run({cell.format, cell.columns, cell.start}, row, first, run);
    for (int i = 0; i < kRunColumns; ++i) sums[i / 4] = fmaf(run[i], x[first + i], sums[i / 4]);
  }
  return (sums[0] + sums[1]) + (sums[2] + sums[3]);
}

JMO_SHARED float integer_product(const Cell& cell, int row, const float* x) {
  // Without scales, and so in a cell of the codes alone, a weight is its code's value.
  const Tile bare{{cell.format.code, true, int(cell.format.zero)}, cell.columns, cell.start};
  const int step = cell.format.group_shift == 4 ? kRunColumns : kBlockColumns;
  float product = 0, run[kRunColumns];
  for (int first = 0; first < cell.columns; first += step) {
    const float* const block = x + first / kBlockColumns * kBlockColumns;
    int largest = 0, dot = 0, sum = 0;
    for (int i = 0; i < kBlockColumns; ++i) largest = magnitude(block[i]) > largest ? magnitude(block[i]) : largest;
    const BlockScale of_x(largest);
    for (int c = first; c < first + step; c += kRunColumns) {
      read_run(bare, row, c, run);
      for (int i = 0; i < kRunColumns; ++i) dot += int(run[i]) * of_x.code(x[c + i]), sum += of_x.code(x[c + i]);
    }
    const int group = first >> cell.format.group_shift;
    float scale, minimum = 0;
    cell.read_scales<1>(group, group + 1, 1, row, &scale, &minimum);
    product = fmaf(float(dot), scale * of_x.scale, product);
    if (cell.format.has_minimums()) product = fmaf(-minimum, of_x.scale * float(sum), product);
  }
  return product;
}

// Includes the row's bias. With `int8`, x is quantized for matrices of integer codes.
JMO_SHARED float ordered_product(const Matrix& matrix, int row, const float* x, bool int8) {
  if (!matrix.format.tiled) return matrix.with_bias(row, plain_product(matrix, row, x));
  const Tile tile = matrix.tile(row / kTileRows);
  float total = 0;
  for (int first = 0, segment = segment_columns(tile.columns); first < tile.columns; first += segment) {
    float sum = 0;
    for (int c = first; c < first + segment && c < tile.columns; c += tile.cell_columns()) {
      sum += int8 && is_integer(tile.format.code) ? integer_product(tile.cell(c), row % kTileRows, x + c)
                                                  : float_product(tile.cell(c), row % kTileRows, x + c);
    }
    total += sum;
  }
  return matrix.with_bias(row, total);
}

}  // namespace jmo
