// From XLA's buffers to the core's arguments, for both platforms.
#pragma once

#include "pool/registry.h"
#include "protocol/scratch.h"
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

// A layer call names its pool by an id or by a handle; see pool/registry.h.
inline int64_t id_of(int64_t id, int device_ordinal) { return id_on_device(id, device_ordinal); }
inline int64_t id_of(const ffi::AnyBuffer& handle, int = 0) { return id_of_handle(handle.untyped_data()); }

// Adds the device's ordinal and the LayerBuffers to `binding`.
template <class Binding>
auto with_layer_call(Binding&& binding) {
  return std::move(binding)
      .template Ctx<ffi::DeviceOrdinal>()
      .template Arg<ffi::AnyBuffer>()
      .template Arg<ffi::AnyBuffer>()
      .template Arg<ffi::AnyBuffer>()
      .template Arg<ffi::AnyBuffer>()
      .template Ret<ffi::AnyBuffer>()
      .template Ret<ffi::AnyBuffer>()
      .template Ret<ffi::AnyBuffer>();
}

// Then those of a backward call: y's gradient, and the weights' gradient.
template <class Binding>
auto with_gradients(Binding&& binding) {
  return std::move(binding).template Arg<ffi::AnyBuffer>().template Ret<ffi::BufferR2<ffi::F32>>();
}

struct LayerBuffers {
  ffi::AnyBuffer x, ids, weights, layer, y, routes, scratch;

  Call call() const {
    return {.tokens = int(ids.dimensions()[0]),
            .top_k = int(ids.dimensions()[1]),
            .x_dtype = dtype_of(x),
            .y_dtype = dtype_of(y),
            .x = x.untyped_data(),
            .ids = static_cast<const int32_t*>(ids.untyped_data()),
            .weights = static_cast<const float*>(weights.untyped_data()),
            .layer = static_cast<const int32_t*>(layer.untyped_data()),
            .y = y.untyped_data(),
            .routes = static_cast<Route*>(routes.untyped_data()),
            .scratch = static_cast<char*>(scratch.untyped_data()),
            .apart = y.dimensions().size() == 3};
  }

  void check(const Pool& pool, bool on_gpu, const Call& call) const {
    if (on_gpu != pool.is_gpu()) {
      throw Error("a pool on the ", on_gpu ? "CPU" : "GPU", " was called on the ", on_gpu ? "GPU" : "CPU",
                  "; put x on pool.device");
    }
    const Shape& shape = pool.shape();
    if (x.element_count() != size_t(call.tokens) * shape.hidden ||
        (on_gpu && scratch.size_bytes() < Scratch(shape, call.tokens, call.top_k, call.dy, nullptr).bytes)) {
      throw Error("this program was compiled for a pool of another shape");
    }
  }
};

// The weighted sum of choices that several devices computed apart: their padded rows, weights and routes, and then y.
template <class Binding>
auto with_choices(Binding&& binding) {
  return std::move(binding)
      .template Arg<ffi::BufferR3<ffi::F32>>()
      .template Arg<ffi::BufferR2<ffi::F32>>()
      .template Arg<ffi::BufferR2<ffi::U8>>()
      .template Ret<ffi::AnyBuffer>();
}

struct Choices {
  Shape shape{};
  Call call{};

  Choices(ffi::BufferR2<ffi::F32> weights, ffi::BufferR2<ffi::U8> routes, ffi::AnyBuffer y) {
    shape.hidden = y.dimensions()[1];
    call.tokens = weights.dimensions()[0], call.top_k = weights.dimensions()[1];
    call.weights = weights.typed_data(), call.routes = reinterpret_cast<Route*>(routes.typed_data());
    call.y_dtype = dtype_of(y), call.y = y.untyped_data();
  }
};

// What some calls have beside their LayerBuffers: nothing, or the gradients of a backward call.
inline void add_to(Call&) {}
inline void add_to(Call& call, ffi::AnyBuffer dy, ffi::ResultBufferR2<ffi::F32> weight_grads) {
  call.dy = dy.untyped_data(), call.weight_grads = weight_grads->typed_data();
}

// `Stream` is empty on the CPU.
template <void (Pool::*kRun)(const Call&), class Name, class... Stream>
struct LayerHandler {
  using In = ffi::AnyBuffer;
  using Out = ffi::Result<ffi::AnyBuffer>;

  template <class... Further>
  static ffi::Error handle(Stream... stream, Name name, int32_t ordinal, In x, In ids, In weights, In layer, Out y,
                           Out routes, Out scratch, Further... further) {
    return guarded([&] {
      const LayerBuffers buffers{x, ids, weights, layer, *y, *routes, *scratch};
      Call call = buffers.call();
      ((call.stream = stream), ...);
      add_to(call, further...);
      const std::shared_ptr<Pool> pool = find_pool(id_of(name, ordinal));
      buffers.check(*pool, sizeof...(stream), call);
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
