// The forms in which files hold weights, and their conversion to records, which loses nothing.
#pragma once

#include <array>
#include <optional>
#include <string>

#include "formats/packings.h"
#include "formats/record.h"
#include "formats/tensor.h"

namespace jmo {

// Collects a cell's codes, a byte each, and writes its numbers in place.
class CellWriter {
 public:
  CellWriter(Format format, int columns, char* start);

  uint8_t* codes(int row) { return codes_[row]; }
  template <class T>
  void set_scale(int row, int group, T value) {
    set(scales_, group * kTileRows + row, value);
  }
  template <class T>
  void set_minimum(int row, int group, T value) {
    set(minimums_, group * kTileRows + row, value);
  }
  // The first is of the scales, and the second of the minimums.
  template <class T>
  void set_factor(int row, int which, T value) {
    set(factors_, which * kTileRows + row, value);
  }
  // A row's word in one of the cell's lines, for codebooks, whose readers write them whole.
  void set_word(int row, int line, uint32_t word) { set(const_cast<char*>(cell.start), line * kTileRows + row, word); }
  void finish();

  const Cell cell;

 private:
  template <class T>
  static void set(char* plane, int index, T value) {
    memcpy(plane + index * sizeof value, &value, sizeof value);
  }

  char *const scales_, *const minimums_, *const factors_;
  uint8_t codes_[kTileRows][kCellColumns];
};

// Reads one of GGUF's blocks. `column` is the block's first, within the cell.
using ReadBlock = void(const uint8_t* block, CellWriter& to, int row, int column);
ReadBlock* find_block_reader(const std::string& name);
ReadBlock* find_codebook_reader(Code code);

// A packing of formats/packings.h, with its group size, its scales' dtype and its zero points settled.
struct Packing {
  static Packing plain(DType dtype) { return {Format::plain(dtype)}; }
  // Always in tiles. The last three arguments are for the names that leave them open.
  static Packing named(const std::string& name, int group, DType scale_dtype, bool zeros);

  int row_step() const;
  int column_step() const;
  std::array<int, 2> code_shape(int rows, int columns) const;
  std::optional<std::array<int, 2>> scale_shape(int rows, int columns) const;

  Format format;
  CodeOrder order = CodeOrder::kFloats;
  GgufType gguf = {};
  ReadBlock* read_block = nullptr;
};

// One of an expert's matrices, with its bias and scales, as the checkpoint or the user has them.
struct PartSource {
  Packing packing;
  Tensor weights;  // bytes, unless they are floats
  std::optional<Tensor> bias, scales = {}, zeros = {}, factor = {};

  // Writes the weights, which are `rows` by `columns`, into a matrix of the packing's format, and pads it with zeros.
  void write(int rows, int columns, const Matrix& to) const;
  // Writes all that follows the weights in the part at `to`.
  void write_bias(const Shape& shape, const Kind& kind, int part, char* to) const;
  // Writes the whole part.
  void pack(const Shape& shape, const Kind& kind, int part, char* to) const;
};

// Without a gate, its source is not read.
using ExpertSource = std::array<PartSource, kParts>;

void pack_record(const Shape& shape, const Kind& kind, const ExpertSource& source, char* record);

}  // namespace jmo
