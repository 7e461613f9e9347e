#include "cpu/tiers.h"

#ifdef __linux__
#include <sys/auxv.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

#include <algorithm>
#include <chrono>
#include <random>

#include "base/error.h"
#include "formats/packings.h"

namespace jmo {
namespace {

// Which of the kernels takes the least time for one token and a few cells. They take turns, since wide vectors are slow
// until the core has warmed to them.
int quickest(const std::vector<const Kernels*>& candidates, Format format) {
  using Clock = std::chrono::steady_clock;
  constexpr int kCells = 8, kTrials = 8;
  std::vector<char> tile(Tile{format, kCells * kCellColumns}.bytes());
  std::generate(tile.begin(), tile.end(), std::minstd_rand());
  const Int8Cell cells[kCells] = {}, *x = cells;
  float sums[kTileRows], *out = sums;
  std::vector<Clock::duration> least(candidates.size(), Clock::duration::max());
  for (size_t trial = 0; trial < kTrials * candidates.size(); ++trial) {
    const size_t i = trial % candidates.size();
    const auto start = Clock::now();
    candidates[i]->project_integers({format, kTileRows, kCells * kCellColumns, tile.data()}, 0, kTileRows, &x, &out, 1);
    least[i] = std::min(least[i], Clock::now() - start);
  }
  return std::min_element(least.begin(), least.end()) - least.begin();
}

struct Tier {
  const char* name;
  std::vector<const Kernels*> by_lookup;
  const Kernels* tuned;

  Tier(const char* name, const Kernels* make(ProjectIntegers*, const Lookups&), ProjectIntegers* integers,
       Lookup last = Lookup::kLoads)
      : name(name) {
    Lookups lookups;
    for (int way = 0; way <= int(last); ++way) {
      std::fill(std::begin(lookups.of), std::end(lookups.of), Lookup(way));
      by_lookup.push_back(make(integers, lookups));
    }
    for (int index = 0; index < kPackings && by_lookup.size() > 1; ++index) {
      const Format format = packing_at(index).format;
      if (has_codebook(format.code)) lookups.of[int(format.code)] = Lookup(quickest(by_lookup, format));
    }
    tuned = make(integers, lookups);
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
    const Lookup last = __builtin_cpu_supports("avx512vbmi") ? Lookup::kPermutes : Lookup::kGathers;
    if (may_use_amx()) found.push_back({"amx", make_avx512_kernels, project_amx_integers, last});
    if (__builtin_cpu_supports("avx512vnni"))
      found.push_back({"vnni", make_avx512_kernels, project_vnni_integers, last});
    found.push_back({"avx512", make_avx512_kernels, project_avx2_integers, Lookup::kGathers});
  }
  // Every processor with these two also has F16C.
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    found.push_back({"avx2", make_avx2_kernels, project_avx2_integers, Lookup::kGathers});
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
    return lookup ? *tier.by_lookup[std::min<size_t>(int(*lookup), tier.by_lookup.size() - 1)] : *tier.tuned;
  }
  throw Error("this processor has no CPU tier named ", name);
}

}  // namespace jmo
