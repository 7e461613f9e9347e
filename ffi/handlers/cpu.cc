#include "cpu/linear.h"
#include "handlers/decode.h"
#include "handlers/handlers.h"

namespace jmo {
namespace {

ffi::Error linear(int64_t id, ffi::AnyBuffer x, ffi::AnyBuffer matrix, ffi::Result<ffi::AnyBuffer> y) {
  return guarded([&] {
    const Linear linear = decode_linear(x, dtype_of(matrix), matrix.untyped_data(), *y);
    const std::shared_ptr<Pool> pool = find_pool(id);
    try {
      run_linear_on_cpu(linear, pool->workers());
    } catch (const Error& error) {
      pool->fail(error.what());
      memset(linear.y, 0xff, y->size_bytes());
    }
  });
}

XLA_FFI_DEFINE_HANDLER(kCaptured, LayerHandlers<>::captured, with_layer_call(ffi::Ffi::Bind()));
XLA_FFI_DEFINE_HANDLER(kHosted, LayerHandlers<>::hosted, with_layer_call(ffi::Ffi::Bind()));
XLA_FFI_DEFINE_HANDLER(kBackward, LayerHandlers<>::backward, with_backward_call(ffi::Ffi::Bind()));
XLA_FFI_DEFINE_HANDLER(
    kLinear, linear,
    ffi::Ffi::Bind().Attr<int64_t>("pool").Arg<ffi::AnyBuffer>().Arg<ffi::AnyBuffer>().Ret<ffi::AnyBuffer>());

}  // namespace

Handlers cpu_handlers() {
  return {{"jmo_captured", reinterpret_cast<void*>(kCaptured)},
          {"jmo_hosted", reinterpret_cast<void*>(kHosted)},
          {"jmo_backward", reinterpret_cast<void*>(kBackward)},
          {"jmo_linear", reinterpret_cast<void*>(kLinear)}};
}

}  // namespace jmo
