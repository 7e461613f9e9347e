// Chooses the CPU kernels at run time.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "workers/cpu_kernels.h"

namespace jmo {

// How a vector of entries is read from a codebook. Gathers beat loads on recent Intel cores, but lose on AMD's and
// under the microcode that mends Downfall, and permutes suit small codebooks. No flag tells which is quickest, so each
// tier times those that it has. The bits are the same.
enum class Lookup { kLoads, kGathers, kPermutes };
constexpr int kLookups = 3;

struct Lookups {
  Lookup of[int(Code::kEnd)];
};

// A tier is float kernels and an integer one. Each is in a file that is compiled for its instructions.
using ProjectIntegers = void(const Matrix& matrix, int first, int rows, const Int8Cell* const* x, float* const* out,
                             int tokens, Lookup lookup);
ProjectIntegers project_portable_integers, project_dotprod_integers, project_avx2_integers, project_vnni_integers,
    project_amx_integers;

// They are never freed.
const Kernels* make_portable_kernels(ProjectIntegers* integers, const Lookups& lookups);
const Kernels* make_avx2_kernels(ProjectIntegers* integers, const Lookups& lookups);
const Kernels* make_avx512_kernels(ProjectIntegers* integers, const Lookups& lookups);

// Those that this processor runs, best first.
std::vector<std::string> available_tiers();
// An empty name gives the best, and no `lookup` the quickest for each code. One that the tier lacks gives its last.
const Kernels& find_kernels(const std::string& tier, std::optional<Lookup> lookup = {});

}  // namespace jmo
