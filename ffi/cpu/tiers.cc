#include "cpu/tiers.h"

#ifdef __x86_64__
#include <immintrin.h>
#endif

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

#if defined(__x86_64__)
constexpr uint64_t kExactMode = 0x1f80;
uint64_t get_mode() { return _mm_getcsr(); }
void set_mode(uint64_t mode) { _mm_setcsr(mode); }
#elif defined(__aarch64__)
constexpr uint64_t kExactMode = 0;
uint64_t get_mode() {
  uint64_t mode;
  asm volatile("mrs %0, fpcr" : "=r"(mode));
  return mode;
}
void set_mode(uint64_t mode) { asm volatile("msr fpcr, %0" : : "r"(mode)); }
#else
#error "Only x86-64 and 64-bit Arm are supported."
#endif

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

ExactMode::ExactMode() : saved_(get_mode()) { set_mode(kExactMode); }
ExactMode::~ExactMode() { set_mode(saved_); }

}  // namespace jmo
