#include "base/exact_mode.h"

#ifdef __x86_64__
#include <immintrin.h>
#endif

namespace jmo {
namespace {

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

ExactMode::ExactMode() : saved_(get_mode()) { set_mode(kExactMode); }
ExactMode::~ExactMode() { set_mode(saved_); }

}  // namespace jmo
