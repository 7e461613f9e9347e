// Chooses the CPU kernels at run time.
#pragma once

#include <string>
#include <vector>

#include "core/cpu_kernels.h"

namespace jmo {

// Each is in a file of its own, compiled for its instructions.
const Kernels& portable_kernels();
const Kernels& avx2_kernels();
const Kernels& avx512_kernels();

// Those that this processor runs, best first.
std::vector<std::string> available_tiers();
// An empty name gives the best.
const Kernels& find_kernels(const std::string& tier);

}  // namespace jmo
