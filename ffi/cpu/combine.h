// The weighted sum of a token's choices, in the order of their ranks.
#pragma once

#include "base/exact_mode.h"
#include "workers/work.h"

namespace jmo {

// `y` has a padded row for each choice, and `cpu_y` holds the rows of those that took Route::kCpu.
inline void combine_on_cpu(const Kernels& kernels, const Shape& shape, const Call& call, const float* y,
                           const float* cpu_y) {
  const ExactMode exact;
  std::vector<float> sum(shape.hidden);
  for (int row = 0, choices = call.choices_per_row(); row < call.y_rows(); ++row) {
    std::fill(sum.begin(), sum.end(), 0.f);
    for (int c = row * choices; c < (row + 1) * choices; ++c) {
      if (!is_computed(call.routes[c])) continue;
      const float* own = (call.routes[c] == Route::kCpu ? cpu_y : y) + size_t(c) * shape.padded_hidden();
      kernels.accumulate(call.weight(c), own, sum.data(), shape.hidden);
    }
    round_row(call.y_dtype, sum.data(), shape.hidden, call.y, size_t(row) * shape.hidden);
  }
}

}  // namespace jmo
