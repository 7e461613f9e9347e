// Chooses the CPU kernels at run time.
#pragma once

#include <string>
#include <vector>

#include "cpu/kernels.h"

namespace jmo {

// Those that this processor runs, best first.
std::vector<std::string> available_tiers();
// An empty name gives the best.
const Kernels& find_kernels(const std::string& tier);

// Rounds to nearest and keeps denormals while it lives, as the GPU does. XLA's own threads flush them.
class ExactMode {
 public:
  ExactMode();
  ~ExactMode();
  ExactMode(const ExactMode&) = delete;

 private:
  uint64_t saved_;
};

}  // namespace jmo
