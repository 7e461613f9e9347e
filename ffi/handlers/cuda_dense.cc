// The CUDA kernels around the experts. All of them replay in a graph.
#include <algorithm>
#include <array>

#include "cuda/add_norm.h"
#include "cuda/delta_step.h"
#include "cuda/kernels.h"
#include "cuda/top_k.h"
#include "handlers/decode.h"
#include "handlers/handlers.h"

namespace jmo {
namespace {

using Floats32 = ffi::Buffer<ffi::F32>;
using Indices = ffi::Span<const int32_t>;

auto on_stream() { return ffi::Ffi::Bind().Ctx<ffi::PlatformStream<cudaStream_t>>(); }
auto with_weights() { return on_stream().Attr<int64_t>("pool").Attr<Indices>("addresses"); }

// The other side of `call_kernel` in layers/addressed.py.
template <size_t kCount>
struct Weights {
  Weights(int64_t pool, Indices indices, ffi::RemainingArgs rest) {
    const size_t given = std::count(indices.begin(), indices.end(), -1);
    if (indices.size() != kCount || given > rest.size()) throw Error("this kernel takes ", kCount, " weights");
    other_operands = rest.size() - given;
    for (size_t i = 0, next = other_operands; i < kCount; ++i) {
      at[i] =
          indices[i] == -1 ? rest.get<ffi::AnyBuffer>(next++)->untyped_data() : find_pool(pool)->address_at(indices[i]);
    }
  }

  std::array<const void*, kCount> at;
  size_t other_operands;
};

ffi::Error top_k(cudaStream_t stream, Floats32 scores, ffi::ResultBuffer<ffi::S32> ids, ffi::Result<Floats32> softmax) {
  return guarded([&] {
    const int columns = scores.dimensions().back();
    launch_top_k(scores.typed_data(), scores.element_count() / columns, columns, ids->dimensions().back(),
                 ids->typed_data(), softmax->typed_data(), stream);
  });
}

// The matrix has the dtype of x.
ffi::Error linear(cudaStream_t stream, int64_t pool, Indices indices, ffi::AnyBuffer x, ffi::RemainingArgs rest,
                  ffi::Result<ffi::AnyBuffer> y) {
  return guarded(
      [&] { launch_linear(decode_linear(x, dtype_of(x), Weights<1>(pool, indices, rest).at[0], *y), stream); });
}

// The terms are the first of `rest`.
ffi::Error add_norm(cudaStream_t stream, int64_t pool, Indices indices, float factor, float epsilon, float offset,
                    Floats32 x, ffi::RemainingArgs rest, ffi::Result<Floats32> total,
                    ffi::Result<ffi::AnyBuffer> normed) {
  return guarded([&] {
    const Weights<1> weights(pool, indices, rest);
    const int columns = x.dimensions().back(), rows = x.element_count() / columns;
    AddNorm norm{rows,
                 columns,
                 dtype_of(*normed),
                 factor,
                 epsilon,
                 offset,
                 x.typed_data(),
                 weights.at[0],
                 total->typed_data(),
                 normed->untyped_data()};
    for (size_t i = 0; i < weights.other_operands; ++i) {
      const ffi::AnyBuffer term = *rest.get<ffi::AnyBuffer>(i);
      if (dtype_of(term) == DType::kFloat32 && !norm.wide) {
        norm.wide = static_cast<const float*>(term.untyped_data());
      } else if (dtype_of(term) == norm.dtype && !norm.narrow) {
        norm.narrow = term.untyped_data();
      } else {
        throw Error("the norm's kernel adds one term in float32 and one in the model's dtype, at most");
      }
    }
    launch_add_norm(norm, stream);
  });
}

// The window and the memory are the first of `rest`, and are aliased to the results.
ffi::Error delta_step(cudaStream_t stream, int64_t pool, Indices indices, float epsilon, Floats32 projected,
                      ffi::Buffer<ffi::PRED> mask, ffi::RemainingArgs rest, ffi::Result<Floats32> window,
                      ffi::Result<Floats32> memory, ffi::Result<ffi::AnyBuffer> output) {
  return guarded([&] {
    const auto [convolution, norm, log_rate, step_bias] = Weights<4>(pool, indices, rest).at;
    launch_delta_step({int(mask.element_count()), int(memory->dimensions()[1] / 2), dtype_of(*output), epsilon,
                       projected.typed_data(), convolution, norm, static_cast<const float*>(log_rate),
                       static_cast<const float*>(step_bias), mask.typed_data(), window->typed_data(),
                       memory->typed_data(), output->untyped_data()},
                      stream);
  });
}

constexpr ffi::Traits kReplayed = ffi::Traits::kCmdBufferCompatible;

XLA_FFI_DEFINE_HANDLER(kTopK, top_k, on_stream().Arg<Floats32>().Ret<ffi::Buffer<ffi::S32>>().Ret<Floats32>(),
                       {kReplayed});
XLA_FFI_DEFINE_HANDLER(kLinear, linear, with_weights().Arg<ffi::AnyBuffer>().RemainingArgs().Ret<ffi::AnyBuffer>(),
                       {kReplayed});
XLA_FFI_DEFINE_HANDLER(kAddNorm, add_norm,
                       with_weights()
                           .Attr<float>("factor")
                           .Attr<float>("epsilon")
                           .Attr<float>("offset")
                           .Arg<Floats32>()
                           .RemainingArgs()
                           .Ret<Floats32>()
                           .Ret<ffi::AnyBuffer>(),
                       {kReplayed});
XLA_FFI_DEFINE_HANDLER(kDeltaStep, delta_step,
                       with_weights()
                           .Attr<float>("epsilon")
                           .Arg<Floats32>()
                           .Arg<ffi::Buffer<ffi::PRED>>()
                           .RemainingArgs()
                           .Ret<Floats32>()
                           .Ret<Floats32>()
                           .Ret<ffi::AnyBuffer>(),
                       {kReplayed});

}  // namespace

Handlers cuda_dense_handlers() {
  return {{"jmo_top_k", reinterpret_cast<void*>(kTopK)},
          {"jmo_linear", reinterpret_cast<void*>(kLinear)},
          {"jmo_add_norm", reinterpret_cast<void*>(kAddNorm)},
          {"jmo_delta_step", reinterpret_cast<void*>(kDeltaStep)}};
}

}  // namespace jmo
