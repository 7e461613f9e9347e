// A chain on a GPU. Each decode_ function reads one operation's arrays and attributes, by the names that its module of
// ops/ gives them, into the struct that its launcher takes.
#include "handlers/cuda_chain.h"

#include <map>

#include "cuda/attention.h"
#include "cuda/blank.h"
#include "cuda/chunk.h"
#include "cuda/compressed.h"
#include "cuda/dense.h"
#include "cuda/streams.h"
#include "handlers/compressed.h"
#include "handlers/looped.h"
#include "handlers/operations.h"

namespace jmo {
namespace {

Activate decode_activate(const Link& link) {
  const Array projected = link.input("projected"), inner = link.result("inner");
  return {.rows = inner.extent(0),
          .width = inner.extent(1),
          .stride = projected.extent(1),
          .activation = {.slope = link.number("slope"),
                         .cubic = link.number("cubic"),
                         .limit = link.number("limit"),
                         .function = Activation::Function(link.integer("function")),
                         .gated = link.flag("gated")},
          .scaled = link.flag("scaled"),
          .dtype = inner.dtype(),
          .first = static_cast<const float*>(projected) + link.integer("first"),
          .output = inner};
}

LowRank decode_adapter(const Link& link) {
  const Array down = link.weight("down");
  if (!down.given()) return {};
  if (down.extent(0) % LowRank::kRankStep) throw Error("an adapter's kernels take no rank of ", down.extent(0));
  return {.rank = down.extent(0), .down = down, .up = link.weight("up"), .inner = link.blank("inner")};
}

TopK decode_route(const Link& link) {
  const Array projected = link.input("projected"), choices = link.input("choices"), ids = link.result("ids");
  const int k = ids.extent(1);
  return {.rows = projected.extent(0),
          .columns = link.integer("experts"),
          .stride = projected.extent(1),
          .k = k,
          .logits = projected,
          .ids = ids,
          .weights = link.result("weights"),
          .scoring = TopK::Scoring(link.integer("scoring")),
          .renormalize = link.flag("renormalize"),
          .scale = link.number("scale"),
          .groups = link.integer("groups"),
          .top_groups = link.integer("top_groups"),
          .group_best = link.integer("group_best"),
          .choice_bias = link.weight("choice_bias"),
          .expert_scales = link.weight("expert_scales"),
          .choices = static_cast<const int32_t*>(choices) + link.integer("layer") * k,
          .choices_stride = choices.extent(1) * k,
          .looked_up = link.input("looked_up")};
}

RopeOffsets decode_rope_offsets(const Link& link) {
  const Array offsets = link.early("rope_offsets");
  return {.values = offsets, .columns = offsets.given() ? offsets.extent(-1) : 0};
}

QkvToCache decode_qkv_to_cache(const Link& link) {
  const Pages pages = decode_written_pages(link, "pages");
  const Array queries = link.result("queries"), frequencies = link.early("frequencies");
  const Array query_norm = link.weight("query_norm"), key_norm = link.weight("key_norm");
  return {.tokens = queries.extent(0) * queries.extent(1),
          .heads = queries.extent(2),
          .kv_heads = pages.planes / 2,
          .size = queries.extent(3),
          .pairs = frequencies.extent(0),
          .value_size = link.integer("value_size"),
          .gate_columns = link.integer("gate_columns"),
          .stride = link.input("projected").extent(-1),
          .query_norm_size = query_norm.given() ? query_norm.extent(0) : 0,
          .key_norm_size = key_norm.given() ? key_norm.extent(0) : 0,
          .norms_values = link.flag("norms_values"),
          .values_are_keys = link.flag("values_are_keys"),
          .dtype = queries.dtype(),
          .epsilon = link.number("epsilon"),
          .offset = link.number("offset"),
          .clip = link.number("clip"),
          .magnitude = link.number("magnitude"),
          .value_scale = link.number("value_scale"),
          .projected = link.input("projected"),
          .positions = link.early("positions"),
          .slots = link.early("slots"),
          .frequencies = frequencies,
          .query_norm = query_norm,
          .key_norm = key_norm,
          .pages = pages,
          .queries = queries,
          .gates = link.result("gates"),
          .rope_offsets = decode_rope_offsets(link)};
}

LatentMatrix decode_latent_matrix(const Link& link) {
  const Array matrix = link.weight("matrix");
  const int heads = link.integer("heads"), plain_size = link.integer("plain_size");
  return {heads, plain_size, matrix.extent(0) / heads - plain_size, matrix.extent(1), matrix.dtype(), matrix};
}

LatentToCache decode_latent_to_cache(const Link& link) {
  const Array latents = link.input("latents"), frequencies = link.early("frequencies");
  return {.matrix = decode_latent_matrix(link),
          .tokens = latents.rows(),
          .pairs = frequencies.given() ? frequencies.extent(0) : 0,
          .interleaved = link.flag("interleaved"),
          .magnitude = link.number("magnitude"),
          .norm = decode_norm(link, "norm"),
          .queries = link.input("queries"),
          .latents = latents,
          .positions = link.early("positions"),
          .slots = link.early("slots"),
          .frequencies = frequencies,
          .pages = decode_written_pages(link, "pages"),
          .absorbed = link.result("absorbed"),
          .growth = link.number("growth"),
          .period = link.integer("period")};
}

LatentValues decode_latent_values(const Link& link) {
  const Array values = link.result("values");
  return {.matrix = decode_latent_matrix(link),
          .tokens = values.rows(),
          .block = link.integer("block"),
          .attended = link.input("attended"),
          .values = values};
}

Indexer decode_indexer(const Link& link) {
  const Array queries = link.result("queries"), scores = link.result("scores");
  const Array table = link.early("table"), frequencies = link.early("frequencies");
  return {.sequences = queries.extent(0),
          .tokens = queries.extent(1),
          .heads = queries.extent(2),
          .size = queries.extent(3),
          .pairs = frequencies.extent(0),
          .group = link.integer("group"),
          .top_groups = link.integer("top_groups"),
          .table_pages = table.extent(1),
          .most_groups = scores.extent(1),
          .scored_at_once = scores.extent(0),
          .dtype = queries.dtype(),
          .magnitude = link.number("magnitude"),
          .query_norm = decode_norm(link, "query_norm"),
          .key_norm = decode_norm(link, "key_norm"),
          .projected = link.input("projected"),
          .table = table,
          .starts = link.early("starts"),
          .counts = link.early("counts"),
          .frequencies = frequencies,
          .keys = decode_written_pages(link, "keys"),
          .pooled = decode_written_pages(link, "pooled"),
          .queries = queries,
          .scores = scores,
          .slots = link.result("slots"),
          .rope_offsets = decode_rope_offsets(link),
          .offsets = link.early("offsets")};
}

// See `Residual.as_streams` in ops/norm.py.
Streams decode_streams(const Link& link, DType dtype) {
  const Array x = link.input("x");
  const int count = link.integer("streams");
  return {.tokens = x.rows(),
          .count = count,
          .hidden = x.extent(-1) / count,
          .dtype = dtype,
          .x = x,
          .wide = link.input("wide"),
          .narrow = link.input("narrow"),
          .gates = link.input("term_gates")};
}

HyperConnection decode_hyper_connection(const Link& link) {
  const Array mixed = link.result("mixed"), total = link.result("total");
  return {.streams = decode_streams(link, mixed.dtype()),
          .norm = decode_norm(link, "norm"),
          .down = decode_bands(link, "down", total.extent(-1)),
          .up = decode_bands(link, "up", link.integer("rank")),
          .total = total,
          .gates = link.result("gates"),
          .mixed = mixed,
          .normed = link.result("normed"),
          .partial = link.result("partial")};
}

MixStreams decode_mix_streams(const Link& link) {
  const Array normed = link.result("normed");
  return {.streams = decode_streams(link, normed.dtype()),
          .term_mixing = link.input("term_mixing"),
          .norm = decode_norm(link, "norm"),
          .rounds = link.integer("rounds"),
          .floor = link.number("floor"),
          .matrix = link.weight("matrix"),
          .bias = link.weight("bias"),
          .scales = link.weight("scales"),
          .total = link.result("total"),
          .gates = link.result("gates"),
          .mixing = link.result("mixing"),
          .normed = normed,
          .partial = link.result("partial")};
}

Drafts decode_drafts(const Link& link) {
  const Array table = link.early("drafts"), pending = link.state("pending");
  if (!table.given()) return {};
  const int32_t* const entries = table;
  return {reinterpret_cast<const StepEntry*>(entries), pending, pending.extent(1), pending.extent(2)};
}

NgramStep decode_ngram_step(const Link& link) {
  const Array projected = link.input("projected"), convolution = link.weight("convolution");
  return {.streams = decode_streams(link, convolution.dtype()),
          .taps = convolution.extent(-1),
          .dilation = link.integer("dilation"),
          .stride = projected.extent(-1),
          .epsilon = link.number("epsilon"),
          .projected = projected,
          .rows = link.early("rows"),
          .key_norm = link.weight("norm_key"),
          .query_norm = link.weight("norm_query"),
          .convolution_norm = link.weight("norm_conv"),
          .convolution = convolution,
          .window = link.state("window"),
          .total = link.result("total"),
          .drafts = decode_drafts(link)};
}

DeltaStep decode_delta_step(const Link& link) {
  const Array projected = link.input("projected"), window = link.state("window"), memory = link.state("memory");
  const Array output = link.result("output");
  return {.batch = projected.extent(0),
          .key_heads = link.integer("key_heads"),
          .heads = memory.extent(1),
          .taps = window.extent(1) + 1,
          .stride = projected.extent(1),
          .dtype = output.dtype(),
          .epsilon = link.number("epsilon"),
          .sigmoid_gate = link.flag("sigmoid_gate"),
          .projected = projected,
          .rows = link.early("rows"),
          .convolution = link.weight("convolution"),
          .norm = link.weight("norm"),
          .log_rate = link.weight("log_rate"),
          .step_bias = link.weight("step_bias"),
          .window = window,
          .memory = memory,
          .output = output,
          .drafts = decode_drafts(link),
          .gates = link.input("gates"),
          .steps = link.input("steps"),
          .lower_bound = link.number("lower_bound")};
}

MambaStep decode_mamba_step(const Link& link) {
  const Array projected = link.input("projected"), window = link.state("window"), memory = link.state("memory");
  const Array output = link.result("output");
  return {.batch = projected.extent(0),
          .heads = memory.extent(1),
          .head_size = memory.extent(3),
          .groups = link.integer("groups"),
          .state_size = memory.extent(2),
          .taps = window.extent(1) + 1,
          .stride = projected.extent(1),
          .dtype = output.dtype(),
          .epsilon = link.number("epsilon"),
          .projected = projected,
          .rows = link.early("rows"),
          .convolution = link.weight("convolution"),
          .convolution_bias = link.weight("convolution_bias"),
          .norm = link.weight("norm"),
          .log_rate = link.weight("log_rate"),
          .step_bias = link.weight("step_bias"),
          .skip = link.weight("skip"),
          .window = window,
          .memory = memory,
          .output = output,
          .scratch = link.result("scratch"),
          .drafts = decode_drafts(link),
          .replayed = link.result("replayed")};
}

DeltaChunk decode_delta_chunk(const Link& link) {
  const Array projected = link.input("projected"), window = link.state("window"), memory = link.state("memory");
  const Array output = link.result("output"), terms = link.result("terms");
  if (projected.extent(1) != kPageTokens ||
      terms.extent(2) * DeltaChunk::kRun * sizeof(float) != sizeof(DeltaChunk::Terms))
    throw Error("a delta net's kernels take segments of ", kPageTokens, " tokens, and room for their terms");
  return {.segments = projected.extent(0),
          .key_heads = link.integer("key_heads"),
          .heads = memory.extent(1),
          .taps = window.extent(1) + 1,
          .stride = projected.extent(2),
          .dtype = output.dtype(),
          .epsilon = link.number("epsilon"),
          .sigmoid_gate = link.flag("sigmoid_gate"),
          .counts = link.early("counts"),
          .continues = link.early("continues"),
          .projected = projected,
          .convolution = link.weight("convolution"),
          .norm = link.weight("norm"),
          .log_rate = link.weight("log_rate"),
          .step_bias = link.weight("step_bias"),
          .window = window,
          .memory = memory,
          .convolved = link.result("convolved"),
          .terms = terms,
          .output = output,
          .gates = link.input("gates"),
          .steps = link.input("steps"),
          .lower_bound = link.number("lower_bound"),
          .decayed = link.result("decayed")};
}

template <auto kDecode, auto kLaunch>
void launch(const Link& link, Queue queue) {
  kLaunch(kDecode(link), queue);
}

const std::map<std::string_view, void (*)(const Link&, Queue)> kOperations = {
    {"activate", launch<decode_activate, launch_activate>},
    {"add_norm", launch<decode_add_norm, launch_add_norm>},
    {"attention", launch<decode_attention, launch_attention>},
    {"best_groups", launch<decode_best_groups, launch_best_groups>},
    {"chunk_linear",
     [](const Link& link, Queue queue) {
       const Linear linear = decode_linear(link);
       launch_chunk_linear(linear, link.early("counts"), queue, 1, link.result("y").extent(0) / linear.tokens);
     }},
    {"compress", launch<decode_compress, launch_compress>},
    {"delta_chunk", launch<decode_delta_chunk, launch_delta_chunk>},
    {"delta_step", launch<decode_delta_step, launch_delta_step>},
    {"depth_mix", launch<decode_depth_mix, launch_depth_mix>},
    {"grouped_linear",
     [](const Link& link, Queue queue) {
       const int32_t* const counts = link.early("counts");
       const int groups = link.input("x").extent(1);
       if (counts) return launch_chunk_linear(decode_grouped_linear(link), counts, queue, groups);
       launch_grouped_linear(decode_grouped_linear(link), groups, queue);
     }},
    {"heads_to_cache", launch<decode_heads_to_cache, launch_heads_to_cache>},
    {"hyper_connection", launch<decode_hyper_connection, launch_hyper_connection>},
    {"indexer", launch<decode_indexer, launch_indexer>},
    {"latent_to_cache", launch<decode_latent_to_cache, launch_latent_to_cache>},
    {"latent_values", launch<decode_latent_values, launch_latent_values>},
    {"mamba_step", launch<decode_mamba_step, launch_mamba_step>},
    {"mix_streams", launch<decode_mix_streams, launch_mix_streams>},
    {"ngram_rows",
     [](const Link& link, Queue queue) { launch_ngram_rows(decode_ngram_rows(link), link.pool().view(), queue); }},
    {"ngram_step", launch<decode_ngram_step, launch_ngram_step>},
    {"qkv_to_cache", launch<decode_qkv_to_cache, launch_qkv_to_cache>},
    {"read_rows", launch<decode_read_rows, launch_read_rows>},
    {"relative_heads", launch<decode_relative_heads, launch_relative_heads>},
    {"route", launch<decode_route, launch_top_k>},
    {"short_convolution", launch<decode_short_convolution, launch_short_convolution>},
    {"take_rows", launch<decode_take_rows, launch_take_rows>},
    {"write_rows", launch<decode_write_rows, launch_write_rows>}};

// Links that were not launched, because they run inside the first kernel of the next link. `_deferrable` in
// ops/fusion.py decides which.
struct Deferred {
  Prologue of_experts{};
  AddNorm norm{};
  std::optional<Linear> linear;
  LowRank adapter;

  void add(const Link& link) {
    if (link.operation() == "add_norm") {
      norm = decode_add_norm(link);
    } else if (link.operation() == "linear") {
      linear = decode_linear(link), adapter = decode_adapter(link);
    } else if (link.operation() == "route") {
      of_experts.routing = decode_route(link);
    } else {
      of_experts.activate = decode_activate(link);
    }
  }

  void launch_with(const Linear& last, const LowRank& of_last, Queue queue) const {
    if (!linear) return launch_linear(last, of_last, norm, queue);
    if (!adapter.rank && !of_last.rank && can_share_kernel(*linear, last))
      return launch_tiled_linear(*linear, {}, norm, queue, &last);
    launch_linear(*linear, adapter, norm, queue);
    launch_linear(last, of_last, {}, queue.overlapping());
  }
};

}  // namespace

void launch_chain(const Chain& chain, cudaStream_t stream) {
  if (const auto blanks = chain.blanks(); !blanks.empty()) launch_blank(blanks.data(), blanks.size(), stream);
  Queue queue(stream);
  Deferred deferred;
  Fork fork(stream);
  for (int index = 0, links = chain.links(); index < links; ++index) {
    const Link link(chain, index);
    if (link.flag("deferred")) {
      deferred.add(link);
      continue;
    }
    if (link.operation() == "experts") {
      if (index + 1 < links && Link(chain, index + 1).flag("independent")) deferred.of_experts.fork = &fork;
      run_experts(link, true, stream, queue.early, &deferred.of_experts);
    } else if (link.operation() == "linear") {
      fork.run(queue, [&](Queue own) { deferred.launch_with(decode_linear(link), decode_adapter(link), own); });
    } else {
      link.find_in(kOperations)(link, queue);
    }
    deferred = {};
    queue = queue.overlapping();
  }
}

}  // namespace jmo
