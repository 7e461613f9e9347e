// The arguments of the operations that both platforms have.
#pragma once

#include "handlers/chain.h"
#include "workers/attention.h"
#include "workers/dense.h"

namespace jmo {

// An attribute has the format and the rows of each band; see Tiled in ops/tiled.py.
inline Bands decode_bands(const Link& link, std::string_view name, int columns) {
  if (columns % kSums) throw Error("a dense matrix's ", columns, " columns are not a multiple of ", kSums);
  const auto numbers = link.attribute<ffi::Span<const int32_t>>(std::string(name) + "_bands");
  const char* const start = link.weight(name);
  Bands bands;
  for (size_t i = 0; i + 1 < numbers.size(); i += 2)
    bands.add(load<Format>(&numbers[i]), numbers[i + 1], columns, start);
  return bands;
}

// See `Norm.numbers` in ops/norm.py.
inline Norm decode_norm(const Link& link, std::string_view name) {
  const Array scale = link.weight(name);
  if (!scale.given()) return {};
  const auto numbers = link.attribute<ffi::Span<const float>>(name);
  return {.scale = scale, .epsilon = numbers[0], .offset = numbers[1], .gain = numbers[2]};
}

inline Linear decode_linear(const Link& link) {
  const Array x = link.input("x"), bias = link.weight("bias");
  Linear linear{.matrix = decode_bands(link, "matrix", x.extent(1)),
                .tokens = x.extent(0),
                .int8_activations = link.flag("int8_activations"),
                .x_dtype = x.dtype(),
                .bias_dtype = bias.given() ? bias.dtype() : DType::kFloat32,
                .x = x,
                .bias = bias,
                .y = link.result("y"),
                .independent = link.flag("independent")};
  if (const auto runs = link.attribute<ffi::Span<const int32_t>>("input_order"); runs.size() > 1) {
    if (runs.size() > Linear::kMostRuns) throw Error("a matrix's columns are in ", runs.size(), " runs");
    linear.run_shift = __builtin_ctz(x.extent(1) / runs.size());
    std::copy(runs.begin(), runs.end(), linear.run);
  }
  return linear;
}

// Its x is [tokens, groups, columns]; see ops/grouped_linear.py.
inline Linear decode_grouped_linear(const Link& link) {
  const Array x = link.input("x");
  return {.matrix = decode_bands(link, "matrix", x.extent(2)),
          .tokens = x.extent(0),
          .int8_activations = link.flag("int8_activations"),
          .x_dtype = x.dtype(),
          .bias_dtype = DType::kFloat32,
          .x = x,
          .bias = nullptr,
          .y = link.result("y")};
}

// A captured call. The last three arguments are a GPU's.
inline void run_experts(const Link& link, bool on_gpu, void* stream = nullptr, bool early = false,
                        const Prologue* prologue = nullptr) {
  const LayerBuffers buffers{link.input("x").buffer(),       link.input("ids").buffer(), link.input("weights").buffer(),
                             link.early("layer").buffer(),   link.result("y").buffer(),  link.result("routes").buffer(),
                             link.result("scratch").buffer()};
  Call captured = buffers.call();
  captured.stream = stream, captured.early = early, captured.prologue = prologue;
  buffers.check(link.pool(), on_gpu, captured);
  link.pool().run_captured(captured);
}

inline TakeRows decode_take_rows(const Link& link) {
  const Array rows = link.result("rows");
  return {.matrix = decode_bands(link, "matrix", rows.extent(2)),
          .count = rows.extent(0),
          .copies = rows.extent(1),
          .scale = link.number("scale"),
          .ids = link.input("ids"),
          .dtype = rows.dtype(),
          .rows = rows};
}

inline AddNorm decode_add_norm(const Link& link) {
  const Array x = link.input("x"), normed = link.result("normed");
  return {.rows = x.rows(),
          .columns = x.extent(-1),
          .dtype = DType(link.integer("dtype")),
          .normed_dtype = normed.given() ? normed.dtype() : DType::kFloat32,
          .factor = link.number("factor"),
          .x = x,
          .wide = link.input("wide"),
          .narrow = link.input("narrow"),
          .scalar = link.weight("scalar"),
          .of_wide = decode_norm(link, "of_wide"),
          .of_narrow = decode_norm(link, "of_narrow"),
          .of_terms = decode_norm(link, "of_terms"),
          .of_total = decode_norm(link, "of_total"),
          .total = link.result("total"),
          .normed = normed};
}

// See `describe` in ops/pages.py.
inline Pages decode_pages(const Link& link, std::string_view name, const Array& array) {
  const auto numbers = link.attribute<ffi::Span<const int32_t>>(name);
  Pages pages{.count = array.extent(0),
              .planes = numbers[1],
              .rows = numbers[2],
              .columns = numbers[3],
              .dtype = DType(numbers[4]),
              .block = numbers[5],
              .row_bytes = numbers[6],
              .plane_bytes = numbers[7],
              .addresses = nullptr,
              .array = nullptr};
  if (numbers[0]) {
    pages.addresses = array;
  } else {
    pages.array = array;
  }
  return pages;
}
inline Pages decode_written_pages(const Link& link, std::string_view name) {
  return decode_pages(link, name, link.state(name));
}

inline PageRows decode_write_rows(const Link& link) {
  const Array slots = link.input("slots");
  return {decode_written_pages(link, "pages"), slots.extent(0), slots, link.input("rows")};
}

inline PageRows decode_read_rows(const Link& link) {
  const Array slots = link.input("slots");
  return {decode_pages(link, "pages", link.input("pages")), slots.extent(0), slots, link.result("rows")};
}

inline Attention decode_attention(const Link& link) {
  const Array queries = link.input("queries"), output = link.result("output");
  const Array table = link.early("table"), slots = link.input("slots");
  const Array token_sinks = link.input("token_sinks"), biases = link.input("biases");
  const Array second_slots = link.input("second_slots"), turns = link.early("turns");
  return {
      .sequences = queries.extent(0),
      .tokens = queries.extent(1),
      .heads = queries.extent(2),
      .kv_heads = link.integer("kv_heads"),
      .key_size = queries.extent(3),
      .value_size = output.extent(3),
      .table_pages = table.given() ? table.extent(1) : 0,
      .most_slots = slots.given() ? slots.extent(-1) : 0,
      .window = link.integer("window"),
      .splits = link.integer("splits"),
      .unsplit_pages = link.integer("unsplit_pages"),
      .warpgroups = link.flag("warpgroups"),
      .scale = link.number("scale"),
      .dtype = queries.dtype(),
      .output_dtype = output.dtype(),
      .queries = queries,
      .pages = decode_pages(link, "pages", link.input("pages")),
      .table = table,
      .slots = slots,
      .starts = link.early("starts"),
      .counts = link.early("counts"),
      .sinks = token_sinks.given() ? token_sinks : link.weight("sinks"),
      .gates = link.input("gates"),
      .output = output,
      .partial = link.result("partial"),
      .token_sinks = token_sinks.given(),
      .softplus_gates = link.flag("softplus_gates"),
      .biases = biases,
      .reach = biases.given() ? biases.extent(-1) : 0,
      .second_pages = second_slots.given() ? decode_pages(link, "second_pages", link.input("second_pages")) : Pages{},
      .second_slots = second_slots,
      .first_lengths = link.early("first_lengths"),
      .most_second_slots = second_slots.given() ? second_slots.extent(-1) : 0,
      .turns = turns,
      .rotated = turns.given() ? turns.extent(-1) : 0};
}

inline NgramRows decode_ngram_rows(const Link& link) {
  const Array ngrams = link.input("ngrams"), rows = link.result("rows");
  return {.lookup = link.pool().runtime().lookup(link.integer("table")),
          .count = ngrams.rows(),
          .dtype = rows.dtype(),
          .ngrams = ngrams,
          .rows = rows};
}

}  // namespace jmo
