#include <map>

#include "cuda/dense.h"
#include "cuda/kernels.h"
#include "handlers/handlers.h"
#include "handlers/operations.h"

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
    launch_combine(choices.shape, choices.call, rows.typed_data(), rows.typed_data());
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

Activate decode_activate(const Link& link) {
  return {.rows = extent(link.result(0), 0),
          .width = extent(link.result(0), 1),
          .stride = extent(link.operand(0), 1),
          .activation = {.slope = link.number("slope"),
                         .cubic = link.number("cubic"),
                         .function = Activation::Function(link.integer("function")),
                         .gated = bool(link.integer("gated"))},
          .scaled = bool(link.integer("scaled")),
          .dtype = dtype_of(link.result(0)),
          .first = link.in<float>(0) + link.integer("first"),
          .output = link.out(0)};
}

TopK decode_route(const Link& link) {
  const int k = extent(link.result(0), 1);
  return {.rows = extent(link.operand(0), 0),
          .columns = link.integer("experts"),
          .stride = extent(link.operand(0), 1),
          .k = k,
          .logits = link.in<float>(0),
          .ids = link.out<int32_t>(0),
          .weights = link.out<float>(1),
          .scoring = TopK::Scoring(link.integer("scoring")),
          .renormalize = bool(link.integer("renormalize")),
          .scale = link.number("scale"),
          .groups = link.integer("groups"),
          .top_groups = link.integer("top_groups"),
          .choice_bias = link.weight<float>(0),
          .choices = link.in<int32_t>(1) + link.integer("layer") * k,
          .choices_stride = extent(link.operand(1), 1) * k};
}

QkvToCache decode_qkv_to_cache(const Link& link) {
  const ffi::AnyBuffer cache = link.result(0), queries = link.result(1);
  return {.tokens = extent(queries, 0) * extent(queries, 1),
          .heads = extent(queries, 2),
          .kv_heads = extent(cache, 1) / 2,
          .size = extent(queries, 3),
          .pairs = extent(link.operand(4), 0),
          .query_norm_size = link.integer("query_norm_size"),
          .key_norm_size = link.integer("key_norm_size"),
          .dtype = dtype_of(queries),
          .epsilon = link.number("epsilon"),
          .offset = link.number("offset"),
          .clip = link.number("clip"),
          .magnitude = link.number("magnitude"),
          .projected = link.in<float>(1),
          .positions = link.in<int32_t>(2),
          .slots = link.in<int32_t>(3),
          .frequencies = link.in<float>(4),
          .query_norm = link.weight(0),
          .key_norm = link.weight(1),
          .cache = link.out(0),
          .queries = link.out(1),
          .gates = link.out<float>(2)};
}

DeltaStep decode_delta_step(const Link& link) {
  return {.batch = extent(link.operand(2), 0),
          .key_heads = link.integer("key_heads"),
          .heads = extent(link.result(1), 1),
          .taps = extent(link.result(0), 1) + 1,
          .stride = extent(link.operand(2), 1),
          .dtype = dtype_of(link.result(2)),
          .epsilon = link.number("epsilon"),
          .sigmoid_gate = link.integer("sigmoid_gate") != 0,
          .projected = link.in<float>(2),
          .rows = link.in<int32_t>(3),
          .convolution = link.weight(0),
          .norm = link.weight(1),
          .log_rate = link.weight<float>(2),
          .step_bias = link.weight<float>(3),
          .window = link.out<float>(0),
          .memory = link.out<float>(1),
          .output = link.out(2)};
}

MambaStep decode_mamba_step(const Link& link) {
  const ffi::AnyBuffer memory = link.result(1);
  return {.batch = extent(link.operand(2), 0),
          .heads = extent(memory, 1),
          .head_size = extent(memory, 3),
          .groups = link.integer("groups"),
          .state_size = extent(memory, 2),
          .taps = extent(link.result(0), 1) + 1,
          .stride = extent(link.operand(2), 1),
          .dtype = dtype_of(link.result(2)),
          .epsilon = link.number("epsilon"),
          .projected = link.in<float>(2),
          .rows = link.in<int32_t>(3),
          .convolution = link.weight(0),
          .convolution_bias = link.weight(1),
          .norm = link.weight(2),
          .log_rate = link.weight<float>(3),
          .step_bias = link.weight<float>(4),
          .skip = link.weight<float>(5),
          .window = link.out<float>(0),
          .memory = link.out<float>(1),
          .output = link.out(2),
          .scratch = link.out<float>(3)};
}

DeltaScan decode_delta_scan(const Link& link) {
  return {.tokens = extent(link.operand(2), 0),
          .key_heads = extent(link.operand(2), 1),
          .heads = extent(link.result(0), 0),
          .count = link.in<int32_t>(1),
          .query = link.in<float>(2),
          .key = link.in<float>(3),
          .value = link.in<float>(4),
          .beta = link.in<float>(5),
          .log_decay = link.in<float>(6),
          .memory = link.out<float>(0),
          .read = link.out<float>(1)};
}

template <auto kDecode, auto kLaunch>
void launch(const Link& link, Queue queue) {
  kLaunch(kDecode(link), queue);
}

const std::map<std::string_view, void (*)(const Link&, Queue)> kOperations = {
    {"activate", launch<decode_activate, launch_activate>},
    {"add_norm", launch<decode_add_norm, launch_add_norm>},
    {"attention", launch<decode_attention, launch_attention>},
    {"delta_scan", launch<decode_delta_scan, launch_delta_scan>},
    {"delta_step", launch<decode_delta_step, launch_delta_step>},
    {"mamba_step", launch<decode_mamba_step, launch_mamba_step>},
    {"qkv_to_cache", launch<decode_qkv_to_cache, launch_qkv_to_cache>},
    {"route", launch<decode_route, launch_top_k>},
    {"take_rows", launch<decode_take_rows, launch_take_rows>}};

void add_to(Prologue& prologue, const Link& link) {
  if (link.operation() == "add_norm") {
    prologue.norm = decode_add_norm(link);
  } else if (link.operation() == "route") {
    prologue.routing = decode_route(link);
  } else {
    prologue.activate = decode_activate(link);
  }
}

// The first kernel is not early, so all that XLA computed is complete before any of them starts.
ffi::Error run_chain(cudaStream_t stream, ffi::Dictionary attributes, ffi::RemainingArgs arguments,
                     ffi::RemainingRets results) {
  return guarded([&] {
    const Chain chain{attributes, arguments, results};
    Queue queue(stream);
    Prologue prologue{};
    for (int index = 0, links = chain.links(); index < links; ++index) {
      const Link link(chain, index);
      if (link.integer("deferred")) {
        add_to(prologue, link);
        continue;
      }
      if (link.operation() == "experts") {
        run_experts(link, true, stream, queue.early, &prologue);
      } else if (link.operation() == "linear") {
        launch_linear(decode_linear(link), prologue.norm, queue);
      } else {
        link.find_in(kOperations)(link, queue);
      }
      prologue = {};
      queue = queue.overlapping();
    }
  });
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
