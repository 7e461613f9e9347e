// The layout of one expert, which is the same in the store, on PCIe and in a slot.
//
// A record is three parts: gate, up and down. A part is a matrix in [out, in] order, then its float32 bias if the pool
// has biases. Both sizes are padded with zeros to a multiple of kSums, so that no kernel has a ragged edge. In
// an expert without a gate, that part has no rows.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "formats/activation.h"
#include "formats/tiles.h"

namespace jmo {

enum Part : int { kGate, kUp, kDown, kParts };

static_assert(kSums % kChunkColumns == 0 && kSums % (2 * kTileRows) == 0);

struct Matrix {
  Format format;
  int rows, columns;
  const char* start;
  const float* bias = nullptr;

  // Of a plain matrix.
  JMO_SHARED size_t row_bytes() const { return size_t(columns) * size_of(format.dtype()); }
  JMO_SHARED const char* row(int index) const { return start + index * row_bytes(); }

  // Of one in tiles.
  JMO_SHARED Tile tile(int index) const {
    return {format, columns, start + size_t(index) * Tile{format, columns}.bytes()};
  }

  // Of the first `count` rows, which in tiles are rounded up to whole ones.
  JMO_SHARED size_t bytes(int count) const {
    return format.tiled ? size_t(count + kTileRows - 1) / kTileRows * tile(0).bytes() : count * row_bytes();
  }
  JMO_SHARED float with_bias(int index, float sum) const { return bias ? sum + bias[index] : sum; }

  // kRunColumns weights of any matrix.
  JMO_SHARED void read(int index, int column, float* to) const {
    if (format.tiled) return read_run(tile(index / kTileRows), index % kTileRows, column, to);
    for (int i = 0; i < kRunColumns; ++i) to[i] = read_as_float(format.dtype(), row(index), column + i);
  }
};

// The sizes, formats and record layout of one layer's experts: all that may differ between the layers of a pool.
struct Kind {
  int experts, width;
  Format format[kParts];
  size_t offset[kParts + 1];  // of each part, and of the record's end

  JMO_SHARED size_t part_bytes(int part) const { return offset[part + 1] - offset[part]; }
  JMO_SHARED size_t record_bytes() const { return offset[kParts]; }
};

// One expert and the choices that name it, which are entries [first, first + count) of a call's sorted order.
// The parts have a pointer each, so that kernels need not know the layer's Kind.
struct alignas(16) Task {
  const char* part[kParts];
  uint32_t first, count;
  Format format[kParts];
  int padded_width;

  JMO_SHARED void take_layout(const Kind& kind) {
    for (int p = 0; p < kParts; ++p) format[p] = kind.format[p];
    padded_width = round_up(kind.width, kSums);
  }
  JMO_SHARED void point_at(const Kind& kind, const char* record) {
    take_layout(kind);
    for (int p = 0; p < kParts; ++p) part[p] = record + kind.offset[p];
  }
};

// What all the layers of a pool have in common.
struct Shape {
  int experts, hidden, width;  // the most experts and the widest of any layer
  bool tiled;                  // Otherwise every matrix is plain,
  DType dtype;                 // in this.
  bool int8_activations, biases;
  Activation activation;

  JMO_SHARED int padded_hidden() const { return round_up(hidden, kSums); }
  JMO_SHARED int padded_width() const { return round_up(width, kSums); }
  JMO_SHARED int first_part() const { return activation.gated ? kGate : kUp; }

  JMO_SHARED Matrix matrix(int part, Format format, int padded_width, const char* start) const {
    const int rows = part == kDown ? padded_hidden() : part < first_part() ? 0 : padded_width;
    Matrix matrix{format, rows, part == kDown ? padded_width : padded_hidden(), start};
    if (biases) matrix.bias = reinterpret_cast<const float*>(start + matrix.bytes(matrix.rows));
    return matrix;
  }
  JMO_SHARED Matrix matrix(int part, const Task& task) const {
    return matrix(part, task.format[part], task.padded_width, task.part[part]);
  }
  Matrix matrix(int part, const Kind& kind, const char* start) const {
    return matrix(part, kind.format[part], round_up(kind.width, kSums), start);
  }

  // A GPU computes gate and up side by side. Without a gate, the two halves of up take their places.
  JMO_SHARED int side_rows(int padded_width) const { return activation.gated ? padded_width : padded_width / 2; }
  JMO_SHARED Matrix side(int part, Format format, const Task& task) const {
    const char* start = part == kGate && activation.gated ? task.part[kGate] : task.part[kUp];
    Matrix side = matrix(kUp, format, task.padded_width, start);
    side.rows = side_rows(side.rows);
    if (part == kUp && !activation.gated) {
      side.start += side.bytes(side.rows);
      if (side.bias) side.bias += side.rows;
    }
    return side;
  }

  // For experts without a gate, the gate's format is set to up's, since a GPU reads the first half of up in that
  // format; see side().
  Kind kind(int experts, int width, Format gate, Format up, Format down) const {
    Kind kind{experts, width, {activation.gated ? gate : up, up, down}};
    Shape unbiased = *this;  // A null matrix has no place for a bias.
    unbiased.biases = false;
    for (int p = 0; p < kParts; ++p) {
      const Matrix part = unbiased.matrix(p, kind, nullptr);
      kind.offset[p + 1] = kind.offset[p] + round_up(part.bytes(part.rows) + biases * part.rows * sizeof(float), 128);
    }
    return kind;
  }
};

// The same work in tasks of at most `most` choices.
inline std::vector<Task> split_tasks(std::span<const Task> tasks, uint32_t most) {
  std::vector<Task> pieces;
  for (Task task : tasks) {
    for (const uint32_t end = task.first + task.count; task.first < end; task.first += task.count) {
      task.count = end - task.first < most ? end - task.first : most;
      pieces.push_back(task);
    }
  }
  return pieces;
}

}  // namespace jmo
