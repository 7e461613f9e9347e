#include <map>
#include <mutex>
#include <tuple>

#include "cuda/device.h"

namespace jmo {

KernelTraits traits_of_kernel(const void* kernel, bool takes_shared_memory) {
  static std::mutex mutex;
  // Never freed: XLA's threads may launch while the process ends.
  static auto& known = *new std::map<std::tuple<const void*, int, bool>, KernelTraits>;
  const std::tuple key{kernel, current_device(), takes_shared_memory};
  const std::lock_guard lock(mutex);
  if (const auto found = known.find(key); found != known.end()) return found->second;
  cudaFuncAttributes built;
  check(cudaFuncGetAttributes(&built, kernel), "asking about a kernel");
  if (takes_shared_memory) {
    const int most = kSharedBytesOfAnyCard - built.sharedSizeBytes;
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, most), "asking for shared memory");
  }
  return known[key] = {built.ptxVersion >= 90, built.sharedSizeBytes};
}

}  // namespace jmo
