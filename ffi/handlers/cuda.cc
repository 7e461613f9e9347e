#include "cuda/delta_step.h"
#include "cuda/kernels.h"
#include "cuda/top_k.h"
#include "handlers/decode.h"
#include "handlers/handlers.h"

namespace jmo {
namespace {

using Floats32 = ffi::Buffer<ffi::F32>;

auto on_stream() { return ffi::Ffi::Bind().Ctx<ffi::PlatformStream<cudaStream_t>>(); }

ffi::Error top_k(cudaStream_t stream, ffi::Buffer<ffi::F32> scores, ffi::ResultBuffer<ffi::S32> ids,
                 ffi::ResultBuffer<ffi::F32> softmax) {
  return guarded([&] {
    const int columns = scores.dimensions().back();
    launch_top_k(scores.typed_data(), scores.element_count() / columns, columns, ids->dimensions().back(),
                 ids->typed_data(), softmax->typed_data(), stream);
  });
}

ffi::Error linear(cudaStream_t stream, ffi::AnyBuffer x, ffi::AnyBuffer matrix, ffi::Result<ffi::AnyBuffer> y) {
  return guarded([&] { launch_linear(decode_linear(x, matrix, *y), stream); });
}

// The window and the memory are operands too, aliased to the results.
ffi::Error delta_step(cudaStream_t stream, float epsilon, Floats32 projected, ffi::AnyBuffer convolution,
                      ffi::AnyBuffer norm, Floats32 log_rate, Floats32 step_bias, ffi::Buffer<ffi::PRED> mask,
                      ffi::RemainingArgs, ffi::Result<Floats32> window, ffi::Result<Floats32> memory,
                      ffi::Result<ffi::AnyBuffer> output) {
  return guarded([&] {
    launch_delta_step(
        {int(mask.element_count()), int(log_rate.element_count() / 2), dtype_of(*output), epsilon,
         projected.typed_data(), convolution.untyped_data(), norm.untyped_data(), log_rate.typed_data(),
         step_bias.typed_data(), mask.typed_data(), window->typed_data(), memory->typed_data(), output->untyped_data()},
        stream);
  });
}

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
XLA_FFI_DEFINE_HANDLER(
    kTopK, top_k, on_stream().Arg<ffi::Buffer<ffi::F32>>().Ret<ffi::Buffer<ffi::S32>>().Ret<ffi::Buffer<ffi::F32>>(),
    {kReplayed});

XLA_FFI_DEFINE_HANDLER(kLinear, linear, on_stream().Arg<ffi::AnyBuffer>().Arg<ffi::AnyBuffer>().Ret<ffi::AnyBuffer>(),
                       {kReplayed});
XLA_FFI_DEFINE_HANDLER(kDeltaStep, delta_step,
                       on_stream()
                           .Attr<float>("epsilon")
                           .Arg<Floats32>()
                           .Arg<ffi::AnyBuffer>()
                           .Arg<ffi::AnyBuffer>()
                           .Arg<Floats32>()
                           .Arg<Floats32>()
                           .Arg<ffi::Buffer<ffi::PRED>>()
                           .RemainingArgs()
                           .Ret<Floats32>()
                           .Ret<Floats32>()
                           .Ret<ffi::AnyBuffer>(),
                       {kReplayed});

}  // namespace

Handlers cuda_handlers() {
  return {{"jmo_captured", reinterpret_cast<void*>(kCaptured)},    {"jmo_hosted", reinterpret_cast<void*>(kHosted)},
          {"jmo_backward", reinterpret_cast<void*>(kBackward)},    {"jmo_linear", reinterpret_cast<void*>(kLinear)},
          {"jmo_delta_step", reinterpret_cast<void*>(kDeltaStep)}, {"jmo_top_k", reinterpret_cast<void*>(kTopK)}};
}

}  // namespace jmo
