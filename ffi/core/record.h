// The layout of one expert, which is the same in the store, on the bus and in a slot.
//
// A record is three parts: gate, up and down. A part is a matrix in [out, in] order, then its scales if it is packed,
// then its float32 bias if the pool has biases. Both sizes are padded with zeros to a multiple of kSums, so that no
// kernel has a ragged edge.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "core/format.h"

namespace jmo {

enum Part : int { kGate, kUp, kDown, kParts };

JMO_SHARED constexpr int64_t round_up(int64_t n, int64_t step) { return (n + step - 1) / step * step; }

struct Matrix {
  Format format;
  int rows, columns;
  const char* codes;
  const char* scales = nullptr;
  const float* bias = nullptr;

  JMO_SHARED size_t row_bytes() const { return size_t(columns) * encoding(format).bits / 8; }
  JMO_SHARED size_t code_bytes() const { return rows * row_bytes(); }
  JMO_SHARED int scale_rows() const { return (rows - 1) / encoding(format).block_rows + 1; }
  JMO_SHARED int scale_columns() const { return (columns - 1) / encoding(format).block_columns + 1; }
  JMO_SHARED size_t scale_row_bytes() const { return scale_columns() * encoding(format).scale_bytes; }
  JMO_SHARED size_t scale_bytes() const { return round_up(scale_rows() * scale_row_bytes(), 128); }

  JMO_SHARED Row row(int index) const {
    return {codes + index * row_bytes(), scales + index / encoding(format).block_rows * scale_row_bytes()};
  }
  JMO_SHARED float with_bias(int index, float sum) const { return bias ? sum + bias[index] : sum; }
};

struct Shape {
  int experts, hidden, width;
  Format format;
  bool biases;
  Activation activation;

  JMO_SHARED int padded_hidden() const { return round_up(hidden, kSums); }
  JMO_SHARED int padded_width() const { return round_up(width, kSums); }
  JMO_SHARED int rows(int part) const { return part == kDown ? padded_hidden() : padded_width(); }
  JMO_SHARED int columns(int part) const { return part == kDown ? padded_width() : padded_hidden(); }
  JMO_SHARED size_t bias_offset(int part) const {
    const Matrix sized{format, rows(part), columns(part), nullptr};
    return sized.code_bytes() + sized.scale_bytes();
  }
  JMO_SHARED size_t part_bytes(int part) const { return bias_offset(part) + (biases ? rows(part) * sizeof(float) : 0); }
  JMO_SHARED size_t part_offset(int part) const { return part * part_bytes(kGate); }
  JMO_SHARED size_t record_bytes() const { return part_offset(kDown) + part_bytes(kDown); }

  JMO_SHARED Matrix matrix(int part, const char* start) const {
    Matrix matrix{format, rows(part), columns(part), start};
    matrix.scales = start + matrix.code_bytes();
    if (biases) matrix.bias = reinterpret_cast<const float*>(start + bias_offset(part));
    return matrix;
  }

  // The same shape, from which the compiler can work out the sizes above.
  template <Format kFormat>
  JMO_SHARED Shape known() const {
    return {experts, hidden, width, kFormat, biases, activation};
  }
};

// One expert and the choices that name it, which are entries [first, first + count) of a call's sorted order.
// The parts have a pointer each because those read from disk are not adjacent.
struct alignas(16) Task {
  const char* part[kParts];
  uint32_t first, count;

  JMO_SHARED void point_at(const Shape& shape, const char* record) {
    for (int p = 0; p < kParts; ++p) part[p] = record + shape.part_offset(p);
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
