#include "cpu/tiers.h"

#ifdef __linux__
#include <sys/auxv.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

#include "base/error.h"

namespace jmo {
namespace {

struct Tier {
  const char* name;
  const Kernels* kernels;
};

#ifdef __x86_64__
// Linux saves the tile registers only for a process that has asked it to.
bool may_use_amx() {
#ifdef __linux__
  constexpr int kRequestPermission = 0x1023, kTileData = 18;
  return __builtin_cpu_supports("amx-int8") && !syscall(SYS_arch_prctl, kRequestPermission, kTileData);
#else
  return false;
#endif
}
#endif

std::vector<Tier> find_tiers() {
  std::vector<Tier> found;
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx512bw")) {
    if (may_use_amx()) found.push_back({"amx", make_avx512_kernels(project_amx_integers)});
    if (__builtin_cpu_supports("avx512vnni")) found.push_back({"vnni", make_avx512_kernels(project_vnni_integers)});
    found.push_back({"avx512", make_avx512_kernels(project_avx2_integers)});
  }
  // Every processor with these two also has F16C.
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    found.push_back({"avx2", make_avx2_kernels(project_avx2_integers)});
  }
#elif defined(__aarch64__) && defined(__linux__)
  if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP)
    found.push_back({"dotprod", make_portable_kernels(project_dotprod_integers)});
#endif
  found.push_back({"portable", make_portable_kernels(project_portable_integers)});
  return found;
}

// Workers may still run while the process exits.
const std::vector<Tier>& tiers() {
  static const auto* found = new std::vector(find_tiers());
  return *found;
}

}  // namespace

std::vector<std::string> available_tiers() {
  std::vector<std::string> names;
  for (const Tier& tier : tiers()) names.push_back(tier.name);
  return names;
}

const Kernels& find_kernels(const std::string& name) {
  for (const Tier& tier : tiers()) {
    if (name.empty() || name == tier.name) return *tier.kernels;
  }
  throw Error("this processor has no CPU tier named ", name);
}

}  // namespace jmo
