#include "cpu/tiers.h"

#ifdef __linux__
#include <sys/auxv.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

#include <algorithm>
#include <chrono>

#include "base/error.h"
#include "formats/packings.h"

namespace jmo {
namespace {

// The least time that one token and a few cells of a codebook take.
auto time_lookups(const Kernels& kernels) {
  using Clock = std::chrono::steady_clock;
  constexpr int kCells = 4, kTrials = 8;
  constexpr Format kFormat = packing_named("iq3_xxs").format;
  const std::vector<char> tile(Tile{kFormat, kCells * kCellColumns}.bytes());
  const Int8Cell cells[kCells] = {}, *x = cells;
  float sums[kTileRows], *out = sums;
  auto least = Clock::duration::max();
  for (int trial = 0; trial < kTrials; ++trial) {
    const auto start = Clock::now();
    kernels.project_integers({kFormat, kTileRows, kCells * kCellColumns, tile.data()}, 0, kTileRows, &x, &out, 1);
    least = std::min(least, Clock::now() - start);
  }
  return least;
}

struct Tier {
  const char* name;
  const Kernels *loads, *gathers, *quicker;

  Tier(const char* name, const Kernels* make(ProjectIntegers*, Lookup), ProjectIntegers* integers)
      : name(name), loads(make(integers, Lookup::kLoads)), gathers(make(integers, Lookup::kGathers)) {
    time_lookups(*loads);  // Wide vectors are slow until the core has warmed to them.
    quicker = time_lookups(*gathers) < time_lookups(*loads) ? gathers : loads;
  }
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
    if (may_use_amx()) found.push_back({"amx", make_avx512_kernels, project_amx_integers});
    if (__builtin_cpu_supports("avx512vnni")) found.push_back({"vnni", make_avx512_kernels, project_vnni_integers});
    found.push_back({"avx512", make_avx512_kernels, project_avx2_integers});
  }
  // Every processor with these two also has F16C.
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    found.push_back({"avx2", make_avx2_kernels, project_avx2_integers});
  }
#elif defined(__aarch64__) && defined(__linux__)
  if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP)
    found.push_back({"dotprod", make_portable_kernels, project_dotprod_integers});
#endif
  found.push_back({"portable", make_portable_kernels, project_portable_integers});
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

const Kernels& find_kernels(const std::string& name, std::optional<Lookup> lookup) {
  for (const Tier& tier : tiers()) {
    if (!name.empty() && name != tier.name) continue;
    return *(!lookup ? tier.quicker : lookup == Lookup::kGathers ? tier.gathers : tier.loads);
  }
  throw Error("this processor has no CPU tier named ", name);
}

}  // namespace jmo
