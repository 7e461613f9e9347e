#include "cpu/tiers.h"

#include "core/error.h"

namespace jmo {
namespace {

struct Tier {
  const char* name;
  const Kernels& (*kernels)();
};

std::vector<Tier> tiers() {
  std::vector<Tier> found;
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx512f")) found.push_back({"avx512", avx512_kernels});
  // Every processor with these two also has F16C.
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) found.push_back({"avx2", avx2_kernels});
#endif
  found.push_back({"portable", portable_kernels});
  return found;
}

}  // namespace

std::vector<std::string> available_tiers() {
  std::vector<std::string> names;
  for (const Tier& tier : tiers()) names.push_back(tier.name);
  return names;
}

const Kernels& find_kernels(const std::string& name) {
  for (const Tier& tier : tiers()) {
    if (name.empty() || name == tier.name) return tier.kernels();
  }
  throw Error("this processor has no CPU tier named ", name);
}

}  // namespace jmo
