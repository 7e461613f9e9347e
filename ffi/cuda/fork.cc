#include "cuda/fork.h"

#include <map>
#include <utility>

namespace jmo {
namespace {

struct Side {
  cudaStream_t stream = nullptr;
  cudaEvent_t event;
};

// The stream and the event are used only while a graph is captured. They are never destroyed, since the stream stays
// part of a capture until XLA ends that capture.
const Side& side_of_thread() {
  thread_local std::map<int, Side> by_device;
  Side& side = by_device[current_device()];
  if (side.stream) return side;
  check(cudaEventCreateWithFlags(&side.event, cudaEventDisableTiming), "creating an event");
  check(cudaStreamCreateWithFlags(&side.stream, cudaStreamNonBlocking), "creating a stream");
  return side;
}

void order(cudaStream_t first, cudaStream_t second) {
  const cudaEvent_t event = side_of_thread().event;
  check(cudaEventRecord(event, first), "recording an event");
  check(cudaStreamWaitEvent(second, event), "ordering two streams");
}

}  // namespace

void Fork::mark() {
  cudaStreamCaptureStatus capture;
  check(cudaStreamIsCapturing(stream_, &capture), "asking about a stream");
  if (capture == cudaStreamCaptureStatusActive) order(stream_, side_ = side_of_thread().stream);
}

void Fork::join() { order(std::exchange(side_, nullptr), stream_); }

}  // namespace jmo
