#include "cuda/top_k.h"
#include "handlers/decode.h"
#include "handlers/handlers.h"

namespace jmo {
namespace {

auto on_stream() { return ffi::Ffi::Bind().Ctx<ffi::PlatformStream<cudaStream_t>>(); }

ffi::Error top_k(cudaStream_t stream, ffi::Buffer<ffi::F32> scores, ffi::ResultBuffer<ffi::S32> ids,
                 ffi::ResultBuffer<ffi::F32> softmax) {
  return guarded([&] {
    const int columns = scores.dimensions().back();
    launch_top_k(scores.typed_data(), scores.element_count() / columns, columns, ids->dimensions().back(),
                 ids->typed_data(), softmax->typed_data(), stream);
  });
}

constexpr auto captured = layer_call<&Pool::run_captured, cudaStream_t>;
constexpr auto hosted = layer_call<&Pool::run_hosted, cudaStream_t>;

// A handler with this trait is traced once into a CUDA graph, and its host code does not run on replay.
constexpr ffi::Traits kReplayed = ffi::Traits::kCmdBufferCompatible;

XLA_FFI_DEFINE_HANDLER(kCaptured, captured, with_layer_call(on_stream()), {kReplayed});
XLA_FFI_DEFINE_HANDLER(kHosted, hosted, with_layer_call(on_stream()));
XLA_FFI_DEFINE_HANDLER(
    kTopK, top_k, on_stream().Arg<ffi::Buffer<ffi::F32>>().Ret<ffi::Buffer<ffi::S32>>().Ret<ffi::Buffer<ffi::F32>>(),
    {kReplayed});

}  // namespace

Handlers cuda_handlers() {
  return {{"jmo_captured", reinterpret_cast<void*>(kCaptured)},
          {"jmo_hosted", reinterpret_cast<void*>(kHosted)},
          {"jmo_top_k", reinterpret_cast<void*>(kTopK)}};
}

}  // namespace jmo
