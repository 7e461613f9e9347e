// What lets one function serve both a CUDA kernel and a CPU thread.
#pragma once

#include <cstdint>

// Always inlined, so that a copy built for AVX-512 can never be linked into code that runs on an older CPU.
#ifdef __CUDACC__
#define JMO_SHARED __host__ __device__ __forceinline__
#else
#define JMO_SHARED inline __attribute__((always_inline))
#endif

// Atomic operations on plain words. On the CPU each is sequentially consistent, so the fences are empty. On the GPU,
// `load` and `load_from_host` acquire. The rest, `peek` among them, are relaxed, so the fences give the order.
namespace jmo::atomic {

#ifdef __CUDA_ARCH__

JMO_SHARED uint32_t load(const uint32_t& word) {
  uint32_t value;
  asm volatile("ld.acquire.gpu.u32 %0, [%1];" : "=r"(value) : "l"(&word) : "memory");
  return value;
}
JMO_SHARED uint64_t load(const uint64_t& word) {
  uint64_t value;
  asm volatile("ld.acquire.gpu.u64 %0, [%1];" : "=l"(value) : "l"(&word) : "memory");
  return value;
}
JMO_SHARED uint64_t load_from_host(const uint64_t& word) {
  uint64_t value;
  asm volatile("ld.acquire.sys.u64 %0, [%1];" : "=l"(value) : "l"(&word) : "memory");
  return value;
}
template <class T>
JMO_SHARED T peek(const T& word) {
  return *const_cast<const volatile T*>(&word);
}
template <class T>
JMO_SHARED void store(T& word, T value) {
  *const_cast<volatile T*>(&word) = value;
}
JMO_SHARED uint32_t set_bits(uint32_t& word, uint32_t bits) { return atomicOr(&word, bits); }
JMO_SHARED uint32_t add(uint32_t& word, uint32_t n) { return atomicAdd(&word, n); }
JMO_SHARED uint64_t add(uint64_t& word, uint64_t n) {
  return atomicAdd(reinterpret_cast<unsigned long long*>(&word), n);
}
JMO_SHARED bool replace(uint64_t& word, uint64_t expected, uint64_t next) {
  return atomicCAS(reinterpret_cast<unsigned long long*>(&word), expected, next) == expected;
}
JMO_SHARED void fence() { __threadfence(); }
JMO_SHARED void fence_for_host() { __threadfence_system(); }

#else

template <class T>
JMO_SHARED T load(const T& word) {
  return __atomic_load_n(&word, __ATOMIC_SEQ_CST);
}
JMO_SHARED uint64_t load_from_host(const uint64_t& word) { return load(word); }
template <class T>
JMO_SHARED T peek(const T& word) {
  return load(word);
}
template <class T>
JMO_SHARED void store(T& word, T value) {
  __atomic_store_n(&word, value, __ATOMIC_SEQ_CST);
}
JMO_SHARED uint32_t set_bits(uint32_t& word, uint32_t bits) { return __atomic_fetch_or(&word, bits, __ATOMIC_SEQ_CST); }
JMO_SHARED uint32_t add(uint32_t& word, uint32_t n) { return __atomic_fetch_add(&word, n, __ATOMIC_SEQ_CST); }
JMO_SHARED uint64_t add(uint64_t& word, uint64_t n) { return __atomic_fetch_add(&word, n, __ATOMIC_SEQ_CST); }
JMO_SHARED bool replace(uint64_t& word, uint64_t expected, uint64_t next) {
  return __atomic_compare_exchange_n(&word, &expected, next, false, __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST);
}
JMO_SHARED void fence() {}
JMO_SHARED void fence_for_host() {}

#endif

}  // namespace jmo::atomic
