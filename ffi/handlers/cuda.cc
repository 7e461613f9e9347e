#include "cuda/device.h"
#include "handlers/decode.h"
#include "handlers/handlers.h"

namespace jmo {
namespace {

auto on_stream() { return ffi::Ffi::Bind().Ctx<ffi::PlatformStream<cudaStream_t>>(); }

using Layer = LayerHandlers<cudaStream_t>;

// An error raised while XLA records a graph breaks that program for good. So there a call on a closed pool gives NaN,
// as it does in a graph that was recorded earlier.
ffi::Error captured(cudaStream_t stream, int64_t id, ffi::AnyBuffer x, ffi::BufferR2<ffi::S32> ids,
                    ffi::BufferR2<ffi::F32> weights, ffi::BufferR0<ffi::S32> layer, ffi::Result<ffi::AnyBuffer> y,
                    ffi::ResultBufferR2<ffi::U8> routes, ffi::Result<ffi::AnyBuffer> scratch) {
  ffi::Error error = Layer::captured(stream, id, x, ids, weights, layer, y, routes, scratch);
  cudaStreamCaptureStatus capture;
  if (error.success() || is_open(id) || cudaStreamIsCapturing(stream, &capture) || !capture) return error;
  return guarded([&] {
    check(cudaMemsetAsync(y->untyped_data(), 0xff, y->size_bytes(), stream), "a fill");
    check(cudaMemsetAsync(routes->untyped_data(), int(Route::kNone), routes->size_bytes(), stream), "a fill");
  });
}

// A handler with this trait is traced once into a CUDA graph, and its host code does not run on replay.
constexpr ffi::Traits kReplayed = ffi::Traits::kCmdBufferCompatible;

XLA_FFI_DEFINE_HANDLER(kCaptured, captured, with_layer_call(on_stream()), {kReplayed});
XLA_FFI_DEFINE_HANDLER(kHosted, Layer::hosted, with_layer_call(on_stream()));
XLA_FFI_DEFINE_HANDLER(kBackward, Layer::backward, with_backward_call(on_stream()));

}  // namespace

Handlers cuda_handlers() {
  Handlers handlers = cuda_dense_handlers();
  handlers.insert({{"jmo_captured", reinterpret_cast<void*>(kCaptured)},
                   {"jmo_hosted", reinterpret_cast<void*>(kHosted)},
                   {"jmo_backward", reinterpret_cast<void*>(kBackward)}});
  return handlers;
}

}  // namespace jmo
