#include "cpu/linear.h"
#include "handlers/decode.h"
#include "handlers/handlers.h"

namespace jmo {
namespace {

ffi::Error linear(int64_t id, ffi::AnyBuffer x, ffi::AnyBuffer matrix, ffi::Result<ffi::AnyBuffer> y) {
  return guarded([&] { run_linear_on_cpu(decode_linear(x, matrix, *y), find_pool(id)->workers()); });
}

XLA_FFI_DEFINE_HANDLER(kCaptured, layer_call<&Pool::run_captured>, with_layer_call(ffi::Ffi::Bind()));
XLA_FFI_DEFINE_HANDLER(kHosted, layer_call<&Pool::run_hosted>, with_layer_call(ffi::Ffi::Bind()));
XLA_FFI_DEFINE_HANDLER(
    kLinear, linear,
    ffi::Ffi::Bind().Attr<int64_t>("pool").Arg<ffi::AnyBuffer>().Arg<ffi::AnyBuffer>().Ret<ffi::AnyBuffer>());

}  // namespace

Handlers cpu_handlers() {
  return {{"jmo_captured", reinterpret_cast<void*>(kCaptured)},
          {"jmo_hosted", reinterpret_cast<void*>(kHosted)},
          {"jmo_linear", reinterpret_cast<void*>(kLinear)}};
}

}  // namespace jmo
