// The layout of one expert, which is the same in the store, on the bus and in a slot.
//
// A record is three parts: gate, up and down. A part is a matrix in [out, in] order, then its float32 bias if the pool
// has biases. Both sizes are padded with zeros to a multiple of kSums, so that no kernel has a ragged edge.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/arithmetic.h"

namespace jmo {

enum Part : int { kGate, kUp, kDown, kParts };

JMO_SHARED constexpr int64_t round_up(int64_t n, int64_t step) { return (n + step - 1) / step * step; }

struct Matrix {
  DType dtype;
  int rows, columns;
  const char* weights;
  const float* bias;  // or null

  JMO_SHARED size_t row_bytes() const { return size_t(columns) * size_of(dtype); }
  JMO_SHARED const char* row(int index) const { return weights + index * row_bytes(); }
  JMO_SHARED float with_bias(int index, float sum) const { return bias ? sum + bias[index] : sum; }
};

struct Shape {
  int experts, hidden, width;
  DType dtype;
  bool biases;
  Activation activation;

  JMO_SHARED int padded_hidden() const { return round_up(hidden, kSums); }
  JMO_SHARED int padded_width() const { return round_up(width, kSums); }
  JMO_SHARED int rows(int part) const { return part == kDown ? padded_hidden() : padded_width(); }
  JMO_SHARED int columns(int part) const { return part == kDown ? padded_width() : padded_hidden(); }
  JMO_SHARED size_t matrix_bytes() const { return size_t(padded_hidden()) * padded_width() * size_of(dtype); }
  JMO_SHARED size_t part_bytes(int part) const { return matrix_bytes() + (biases ? rows(part) * sizeof(float) : 0); }
  JMO_SHARED size_t part_offset(int part) const { return part * part_bytes(kGate); }
  JMO_SHARED size_t record_bytes() const { return part_offset(kDown) + part_bytes(kDown); }

  JMO_SHARED Matrix matrix(int part, const char* start) const {
    const float* bias = biases ? reinterpret_cast<const float*>(start + matrix_bytes()) : nullptr;
    return {dtype, rows(part), columns(part), start, bias};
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

}  // namespace jmo
