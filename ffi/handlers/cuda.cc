// XLA's custom calls on a GPU.
#include "cuda/dense.h"
#include "cuda/kernels.h"
#include "handlers/cuda_chain.h"
#include "handlers/handlers.h"

namespace jmo {
namespace {

// A handler with this trait is traced once into a CUDA graph, and its host code does not run on replay.
constexpr ffi::Traits kReplayed = ffi::Traits::kCmdBufferCompatible;

using Out = ffi::Result<ffi::AnyBuffer>;

auto on_stream() { return ffi::Ffi::Bind().Ctx<ffi::PlatformStream<cudaStream_t>>(); }

// An error raised while XLA records a graph breaks that program for good. So there a call on a closed pool gives NaN,
// as it does in a graph that was recorded earlier.
ffi::Error captured(cudaStream_t stream, int64_t pool, int32_t ordinal, ffi::AnyBuffer x, ffi::AnyBuffer ids,
                    ffi::AnyBuffer weights, ffi::AnyBuffer layer, Out y, Out routes, Out scratch) {
  ffi::Error error =
      LayerHandlers<int64_t, cudaStream_t>::captured(stream, pool, ordinal, x, ids, weights, layer, y, routes, scratch);
  cudaStreamCaptureStatus capture;
  if (error.success() || is_open(id_of(pool, ordinal)) || cudaStreamIsCapturing(stream, &capture) || !capture)
    return error;
  return guarded([&] {
    check(cudaMemsetAsync(y->untyped_data(), 0xff, y->size_bytes(), stream), "a fill");
    check(cudaMemsetAsync(routes->untyped_data(), int(Route::kNone), routes->size_bytes(), stream), "a fill");
  });
}

ffi::Error combine(cudaStream_t stream, ffi::BufferR3<ffi::F32> rows, ffi::BufferR2<ffi::F32> weights,
                   ffi::BufferR2<ffi::U8> routes, Out y) {
  return guarded([&] {
    Choices choices(weights, routes, *y);
    choices.call.stream = stream;
    launch_combine(choices.shape, choices.call, rows.typed_data());
  });
}

using Floats32 = ffi::Buffer<ffi::F32>;

// Routers run without a runtime, in any program.
ffi::Error top_k(cudaStream_t stream, Floats32 scores, ffi::ResultBuffer<ffi::S32> ids, ffi::Result<Floats32> softmax) {
  return guarded([&] {
    const int columns = scores.dimensions().back();
    const int rows = scores.element_count() / columns, k = ids->dimensions().back();
    launch_top_k({rows, columns, columns, k, scores.typed_data(), ids->typed_data(), softmax->typed_data()}, stream);
  });
}

ffi::Error run_chain(cudaStream_t stream, ffi::Dictionary attributes, ffi::RemainingArgs arguments,
                     ffi::RemainingRets results) {
  return guarded([&] { launch_chain({attributes, arguments, results}, stream); });
}

auto any_arguments() { return on_stream().Attrs().RemainingArgs().RemainingRets(); }
auto by_id() { return with_layer_call(on_stream().Attr<int64_t>("pool")); }
auto by_handle() { return with_layer_call(on_stream().Arg<ffi::AnyBuffer>()); }
auto backward() { return with_gradients(by_id()); }
auto of_choices() { return with_choices(on_stream()); }
auto of_scores() { return on_stream().Arg<Floats32>().Ret<ffi::Buffer<ffi::S32>>().Ret<Floats32>(); }

}  // namespace

Handlers cuda_handlers() {
  using ById = LayerHandlers<int64_t, cudaStream_t>;
  return {{"jmo_captured", handler<captured, by_id, kReplayed>()},
          {"jmo_hosted", handler<ById::hosted, by_id>()},
          {"jmo_backward", handler<ById::backward, backward>()},
          {"jmo_hosted_by_handle", handler<LayerHandlers<ffi::AnyBuffer, cudaStream_t>::hosted, by_handle>()},
          {"jmo_combine", handler<combine, of_choices, kReplayed>()},
          {"jmo_top_k", handler<top_k, of_scores, kReplayed>()},
          {"jmo_chain", handler<run_chain, any_arguments, kReplayed>()}};
}

}  // namespace jmo
