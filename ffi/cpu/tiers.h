// Chooses the CPU kernels at run time.
#pragma once

#include <string>
#include <vector>

#include "workers/cpu_kernels.h"

namespace jmo {

// A tier is float kernels and an integer one. Each is in a file that is compiled for its instructions.
using ProjectIntegers = void(const Matrix& matrix, int first, int rows, const Int8Cell* const* x, float* const* out,
                             int tokens);
ProjectIntegers project_portable_integers, project_dotprod_integers, project_avx2_integers, project_vnni_integers,
    project_amx_integers;

// They are never freed.
const Kernels* make_portable_kernels(ProjectIntegers* integers);
const Kernels* make_avx2_kernels(ProjectIntegers* integers);
const Kernels* make_avx512_kernels(ProjectIntegers* integers);

// Those that this processor runs, best first.
std::vector<std::string> available_tiers();
// An empty name gives the best.
const Kernels& find_kernels(const std::string& tier);

}  // namespace jmo
