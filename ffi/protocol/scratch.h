// How a call on a GPU divides the scratch that XLA gives it.
#pragma once

#include <algorithm>

#include "protocol/captured.h"

namespace jmo {

// A task for the tensor cores has at most this many tokens, so a popular expert takes several.
constexpr int kTileTokens = 64;

struct Scratch {
  Plan* plan;
  Task* tasks;
  uint32_t* order;
  // Padded rows, in float32 or, for the tensor cores, in the call's x_dtype. See ExpertWork.
  void *x, *hidden;
  float* y;
  float *dy = nullptr, *gate = nullptr, *up = nullptr;  // in a backward call
  size_t bytes;

  Scratch(const Shape& shape, int tokens, int top_k, bool backward, char* start) : bytes(0) {
    const size_t choices = size_t(tokens) * top_k;
    const auto take = [&](size_t size) {
      const uintptr_t at = reinterpret_cast<uintptr_t>(start) + bytes;
      bytes += round_up(size, 256);
      return reinterpret_cast<void*>(at);
    };
    plan = static_cast<Plan*>(take(sizeof(Plan)));
    tasks = static_cast<Task*>(take((std::min<size_t>(shape.experts, choices) + choices / kTileTokens) * sizeof(Task)));
    order = static_cast<uint32_t*>(take(choices * sizeof(uint32_t)));
    x = take(size_t(tokens) * shape.padded_hidden() * sizeof(float));
    hidden = take(choices * shape.padded_width() * sizeof(float));
    y = static_cast<float*>(take(choices * shape.padded_hidden() * sizeof(float)));
    if (!backward) return;
    dy = static_cast<float*>(take(size_t(tokens) * shape.padded_hidden() * sizeof(float)));
    for (float** values : {&gate, &up})
      *values = static_cast<float*>(take(choices * shape.padded_width() * sizeof(float)));
  }
};

}  // namespace jmo
