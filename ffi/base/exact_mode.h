// The floating-point mode of every CPU kernel.
#pragma once

#include <cstdint>

namespace jmo {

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
