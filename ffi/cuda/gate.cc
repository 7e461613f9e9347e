// Makes a stream wait at a Gate, with no kernel running.
#include <cuda.h>
#include <dlfcn.h>

#include "base/threads.h"
#include "cuda/kernels.h"

namespace jmo {
namespace {

using WaitForValue = CUresult (*)(CUstream, CUdeviceptr, cuuint32_t, unsigned);

// Returns cuStreamWaitValue32, or null if the system does not support it. Only a trial tells. That runs on a stream of
// its own, so that it cannot break a graph capture.
WaitForValue find_wait(CUdeviceptr word) {
  void* const driver = dlopen("libcuda.so.1", RTLD_LAZY);
  const auto wait = reinterpret_cast<WaitForValue>(driver ? dlsym(driver, "cuStreamWaitValue32_v2") : nullptr);
  cudaStream_t stream;
  check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "creating a stream");
  const bool works = wait && wait(stream, word, 0, CU_STREAM_WAIT_VALUE_GEQ) == CUDA_SUCCESS;
  cudaStreamDestroy(stream);
  return works ? wait : nullptr;
}

void wait_on_host(void* gate) {
  poll_until(Seconds::max(), [=] { return !atomic::load(*static_cast<uint32_t*>(gate)); });
}

}  // namespace

void launch_wait_at_gate(const Gate& gate, cudaStream_t stream) {
  const auto word = reinterpret_cast<CUdeviceptr>(gate.on_device);
  static const WaitForValue wait = find_wait(word);
  // A host function does the same, but adds 0.3 ms even if the gate is open.
  if (!wait) return check(cudaLaunchHostFunc(stream, wait_on_host, gate.on_host), "queueing a wait for the workers");
  if (const CUresult result = wait(stream, word, 0, CU_STREAM_WAIT_VALUE_EQ))
    throw Error("queueing a wait for the workers failed with CUDA's error ", int(result));
}

}  // namespace jmo
