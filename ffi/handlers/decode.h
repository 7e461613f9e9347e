// From XLA's buffers to the core's arguments, for both platforms.
#pragma once

#include "core/registry.h"
#include "core/scratch.h"
#include "xla/ffi/api/ffi.h"

namespace jmo {

namespace ffi = xla::ffi;

inline DType dtype_of(const ffi::AnyBuffer& buffer) {
  switch (buffer.element_type()) {
    case ffi::F32:
      return DType::kFloat32;
    case ffi::BF16:
      return DType::kBFloat16;
    case ffi::F16:
      return DType::kFloat16;
    default:
      throw Error("an operand is not float32, bfloat16 or float16");
  }
}

// No exception may cross into XLA.
template <class Body>
ffi::Error guarded(Body body) {
  try {
    body();
    return ffi::Error::Success();
  } catch (const std::exception& error) {
    return ffi::Error(ffi::ErrorCode::kFailedPrecondition, std::string("jax_moe_offload: ") + error.what());
  }
}

// XLA's entry point for `kFunction`, whose parameters `kBind()` describes.
template <auto kFunction, auto kBind, ffi::Traits... kTraits>
void* handler() {
  XLA_FFI_Handler* entry = [](XLA_FFI_CallFrame* frame) {
    static const ffi::Ffi* bound = kBind().To(kFunction, {kTraits...}).release();
    return bound->Call(frame);
  };
  return reinterpret_cast<void*>(entry);
}

// A layer call names its pool by an id or by a handle; see core/registry.h.
inline int64_t id_of(int64_t id) { return id; }
inline int64_t id_of(const ffi::AnyBuffer& handle) { return id_of_handle(handle.untyped_data()); }

// Adds the operands and results of a layer call to `binding`.
template <class Binding>
auto with_layer_call(Binding&& binding) {
  return std::move(binding)
      .template Arg<ffi::AnyBuffer>()
      .template Arg<ffi::BufferR2<ffi::S32>>()
      .template Arg<ffi::BufferR2<ffi::F32>>()
      .template Arg<ffi::BufferR0<ffi::S32>>()
      .template Ret<ffi::AnyBuffer>()
      .template Ret<ffi::BufferR2<ffi::U8>>()
      .template Ret<ffi::AnyBuffer>();
}

// Then those of a backward call: y's gradient, and the weights' gradient.
template <class Binding>
auto with_gradients(Binding&& binding) {
  return std::move(binding).template Arg<ffi::AnyBuffer>().template Ret<ffi::BufferR2<ffi::F32>>();
}

// `Stream` is empty on the CPU, and `Backward` in a forward call.
template <void (Pool::*kRun)(const Call&), class Name, class... Stream>
struct LayerHandler {
  template <class... Backward>
  static ffi::Error handle(Stream... stream, Name name, ffi::AnyBuffer x, ffi::BufferR2<ffi::S32> ids,
                           ffi::BufferR2<ffi::F32> weights, ffi::BufferR0<ffi::S32> layer,
                           ffi::Result<ffi::AnyBuffer> y, ffi::ResultBufferR2<ffi::U8> routes,
                           ffi::Result<ffi::AnyBuffer> scratch, Backward... backward) {
    return guarded([&] {
      Call call{int(ids.dimensions()[0]),
                int(ids.dimensions()[1]),
                dtype_of(x),
                dtype_of(*y),
                x.untyped_data(),
                ids.typed_data(),
                weights.typed_data(),
                layer.typed_data(),
                y->untyped_data(),
                reinterpret_cast<Route*>(routes->typed_data()),
                static_cast<char*>(scratch->untyped_data()),
                stream...};
      if constexpr (sizeof...(backward)) {
        auto [dy, weight_grads] = std::tuple(backward...);
        call.dy = dy.untyped_data(), call.weight_grads = weight_grads->typed_data();
      }
      const std::shared_ptr<Pool> pool = find_pool(id_of(name));
      constexpr bool on_gpu = sizeof...(stream);
      if (on_gpu != pool->is_gpu()) {
        throw Error("a pool on the ", on_gpu ? "CPU" : "GPU", " was called on the ", on_gpu ? "GPU" : "CPU",
                    "; put x on pool.device");
      }
      const Shape& shape = pool->shape();
      if (x.element_count() != size_t(call.tokens) * shape.hidden ||
          (on_gpu && scratch->size_bytes() < Scratch(shape, call.tokens, call.top_k, call.dy, nullptr).bytes)) {
        throw Error("this program was compiled for a pool of another shape");
      }
      ((*pool).*kRun)(call);
    });
  }
};

template <class Name, class... Stream>
struct LayerHandlers {
  using Hosted = LayerHandler<&Pool::run_hosted, Name, Stream...>;
  static constexpr auto captured = LayerHandler<&Pool::run_captured, Name, Stream...>::template handle<>;
  static constexpr auto hosted = Hosted::template handle<>;
  static constexpr auto backward = Hosted::template handle<ffi::AnyBuffer, ffi::ResultBufferR2<ffi::F32>>;
};

}  // namespace jmo
