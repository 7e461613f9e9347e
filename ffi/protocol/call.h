// The arguments of one layer call. A choice is one of a token's experts: choice = token * top_k + rank.
#pragma once

#include <cstdint>

#include "base/arithmetic.h"

namespace jmo {

// Calls of up to this many tokens give the same bits on every processor.
constexpr int kExactTokens = 16;

// What a pool does with misses.
enum class Misses : int { kAuto, kCpu, kUpload, kCallback };

// The way that one choice took. A call returns these, and the host callback computes the choices left to it.
enum class Route : uint8_t { kNone, kResident, kUpload, kCpu, kCallback };

JMO_SHARED bool is_computed(Route route) { return route != Route::kNone && route != Route::kCallback; }

// What a failed call fills y with. It is a NaN in any dtype, and no float has higher bits.
constexpr uint32_t kPoison = ~0u;

struct Prologue;

// All pointers are to the device's memory.
struct Call {
  int tokens, top_k;
  DType x_dtype, y_dtype;
  const void* x;         // [tokens, hidden]
  const int32_t* ids;    // [tokens, top_k]; an id out of range contributes nothing
  const float* weights;  // [tokens, top_k]
  const int32_t* layer;
  void* y;        // [tokens, hidden]
  Route* routes;  // [tokens, top_k]
  char* scratch;
  void* stream = nullptr;  // XLA's, on a GPU
  bool early = false;      // Its first kernel may start before the one that computes its operands ends.
  bool apart = false;      // y is [tokens, top_k, hidden]: each choice's output, without its weight
  // Set in a backward call, whose y is then the gradient of x.
  const void* dy = nullptr;            // like x
  float* weight_grads = nullptr;       // like weights
  const Prologue* prologue = nullptr;  // of a captured call on a GPU, and in the host's memory

  JMO_SHARED int choices() const { return tokens * top_k; }
  JMO_SHARED int y_rows() const { return apart ? choices() : tokens; }
  JMO_SHARED int choices_per_row() const { return apart ? 1 : top_k; }
  JMO_SHARED float weight(int choice) const { return apart ? 1.f : weights[choice]; }

  // Element `index` of x, as if its rows were padded with zeros.
  JMO_SHARED float padded_x(int hidden, int padded_hidden, int index) const {
    const int token = index / padded_hidden, column = index % padded_hidden;
    return column < hidden ? read_as_float(x_dtype, x, int64_t(token) * hidden + column) : 0.f;
  }
};

}  // namespace jmo
