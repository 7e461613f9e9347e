// What the CUDA files share: error checks, kernel launches and asynchronous copies.
//
// Decode kernels use programmatic dependent launch, which is called an early start here. Such a kernel calls
// release_next(), which lets the next kernel start; loads what does not depend on the previous kernel, such as its
// weights; and then calls await_previous() before it reads its input. Before Hopper both calls do nothing, and kernels
// run one after another.
//
// In these files a lane is a thread's index in its warp, and a multiprocessor is an SM.
#pragma once

#include <cuda_runtime.h>

#include <algorithm>
#include <span>

#include "base/device_profile.h"
#include "base/error.h"

namespace jmo {

inline void check(cudaError_t result, const char* what) {
  if (result == cudaSuccess) return;
  cudaGetLastError();  // Leaves no error behind for the next caller.
  throw Error(what, " failed: ", cudaGetErrorString(result));
}

inline int current_device() {
  int device;
  check(cudaGetDevice(&device), "finding the current device");
  return device;
}

inline const DeviceProfile& device_profile() { return device_profile(current_device()); }

// Makes a device current while it lives.
class OnDevice {
 public:
  explicit OnDevice(int device) : device_(device), before_(current_device()) {
    check(cudaSetDevice(device), "choosing a device");
  }
  ~OnDevice() {
    if (before_ != device_) cudaSetDevice(before_);
  }

 private:
  int device_, before_;
};

// The most shared memory that a block may use, which is all that an RTX card gives. Launch refuses more on every card,
// so that a test on a larger card finds the fault too.
constexpr int kSharedBytesOfAnyCard = 99 << 10;

// The stream of a launch, and whether the kernel may start early, once the previous kernel has called release_next().
// Until an early kernel calls await_previous(), it may touch only weights, state, and what was complete before that
// release. At least one of its blocks must call await_previous(), even with no work to do: the next kernel waits only
// for this one, and takes that to mean that all earlier kernels have ended.
struct Queue {
  cudaStream_t stream;
  bool early;

  Queue(cudaStream_t stream, bool early = false) : stream(stream), early(early) {}
  Queue overlapping() const { return {stream, true}; }
};

struct KernelTraits {
  // The value of kStartsEarly in the code that was loaded. The device's compute capability does not tell, since code
  // built for an older card also runs on a newer one.
  bool starts_early;
  size_t static_shared_bytes;
};
// For the current device. The answer is cached, since asking CUDA takes longer than a launch. With
// `takes_shared_memory`, this also raises the kernel's limit on dynamic shared memory to kSharedBytesOfAnyCard.
KernelTraits traits_of_kernel(const void* kernel, bool takes_shared_memory);

#ifdef __CUDACC__

#if __CUDA_ARCH__ >= 900
constexpr bool kStartsEarly = true;  // in device code
#else
constexpr bool kStartsEarly = false;
#endif

__device__ __forceinline__ void await_previous() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

__device__ __forceinline__ void release_next() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

__device__ __forceinline__ void prefetch_to_l2(const void* line) {
  asm volatile("prefetch.global.L2 [%0];" : : "l"(line));
}
__device__ __forceinline__ void prefetch_to_l1(const void* line) {
  asm volatile("prefetch.global.L1 [%0];" : : "l"(line));
}

__device__ __forceinline__ int thread_index() {
  return (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;
}
__device__ __forceinline__ int thread_count() { return blockDim.x * blockDim.y * blockDim.z; }

// Starts a copy of 16 bytes to shared memory. Unless `real`, it writes zeros and does not read `from`.
__device__ __forceinline__ void copy_async(void* to, const void* from, bool real) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
               :
               : "r"(uint32_t(__cvta_generic_to_shared(to))), "l"(from), "r"(real ? 16 : 0)
               : "memory");
}

__device__ __forceinline__ void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all of this thread's copies but the group that it committed last. await_earlier_copies() adds a barrier,
// after which the whole block's copies are visible.
__device__ __forceinline__ void await_earlier_copies_of_thread() {
  asm volatile("cp.async.wait_group 1;" ::: "memory");
}
__device__ __forceinline__ void await_earlier_copies() { await_earlier_copies_of_thread(), __syncthreads(); }

// Limits the copies that a thread has in flight. A multiprocessor answers its loads in order, so the loads of the
// kernel that is still running would otherwise wait behind all those of one that has started early.
__device__ __forceinline__ void pace_copies() {
#if __CUDA_ARCH__ >= 900  // On older cards no kernel starts early.
  commit_copies();
  asm volatile("cp.async.wait_group 2;" ::: "memory");
#endif
}

__device__ __forceinline__ void await_copies_of_warp() {
  asm volatile("cp.async.wait_all;" ::: "memory");
  __syncwarp();
}

// Marks weights that a kernel reads once as streaming. The L2 cache evicts them first, and so keeps the activations and
// state that every layer uses.
inline cudaLaunchAttribute read_once(std::span<const char> weights) {
  int most;
  check(cudaDeviceGetAttribute(&most, cudaDevAttrMaxAccessPolicyWindowSize, current_device()),
        "asking about the device");
  cudaLaunchAttribute policy{cudaLaunchAttributeAccessPolicyWindow};
  policy.val.accessPolicyWindow = {const_cast<char*>(weights.data()), std::min<size_t>(weights.size(), most), 1,
                                   cudaAccessPropertyStreaming, cudaAccessPropertyStreaming};
  return policy;
}

// A launch's configuration. Call it with a kernel and that kernel's arguments.
struct Launch {
  dim3 grid, threads;
  Queue queue;
  size_t shared_bytes = 0;
  std::span<const char> weights = {};  // see read_once

  template <class... Parameters, class... Arguments>
  void operator()(void (*kernel)(Parameters...), const Arguments&... arguments) const {
    const KernelTraits traits = traits_of_kernel(reinterpret_cast<const void*>(kernel), shared_bytes);
    if (const size_t asked = shared_bytes + traits.static_shared_bytes; asked > kSharedBytesOfAnyCard) {
      throw Error("a kernel asks for ", asked, " bytes of shared memory, and some cards give a block only ",
                  kSharedBytesOfAnyCard);
    }
    cudaLaunchAttribute attributes[2] = {};
    unsigned count = 0;
    if (!weights.empty()) attributes[0] = read_once(weights);
    if (attributes[0].val.accessPolicyWindow.num_bytes) ++count;  // A device may have no such window.
    if (queue.early && traits.starts_early) {
      attributes[count].id = cudaLaunchAttributeProgrammaticStreamSerialization;
      attributes[count++].val.programmaticStreamSerializationAllowed = 1;
    }
    const cudaLaunchConfig_t config{grid, threads, shared_bytes, queue.stream, attributes, count};
    check(cudaLaunchKernelEx(&config, kernel, arguments...), "launching a kernel");
  }
};

// The ThreadGroup of protocol/protocol.h.
struct Block {
  template <class Body>
  __device__ __forceinline__ void each(int n, Body body) const {
    for (int i = threadIdx.x; i < n; i += blockDim.x) body(i);
    __syncthreads();
  }
  __device__ __forceinline__ uint64_t now() const {
    uint64_t ns;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(ns));
    return ns;
  }
  __device__ __forceinline__ void pause() const {}
};

#endif

}  // namespace jmo
