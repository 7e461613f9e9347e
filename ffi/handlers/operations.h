// The arguments of the operations that both platforms have.
#pragma once

#include "handlers/chain.h"
#include "workers/dense.h"

namespace jmo {

inline int extent(const ffi::AnyBuffer& buffer, int axis) { return buffer.dimensions()[axis]; }

// The attribute `bands` has the format and the rows of each; see Tiled in ops/tiled.py.
inline Bands decode_bands(const Link& link, const char* start, int columns) {
  if (columns % kSums) throw Error("a dense matrix's ", columns, " columns are not a multiple of ", kSums);
  const auto numbers = link.attribute<ffi::Span<const int32_t>>("bands");
  Bands bands;
  for (size_t i = 0; i + 1 < numbers.size(); i += 2)
    bands.add(load<Format>(&numbers[i]), numbers[i + 1], columns, start);
  return bands;
}

inline Linear decode_linear(const Link& link) {
  const ffi::AnyBuffer x = link.operand(0);
  Linear linear{.matrix = decode_bands(link, link.weight<char>(0), extent(x, 1)),
                .tokens = extent(x, 0),
                .int8_activations = bool(link.integer("int8_activations")),
                .x_dtype = dtype_of(x),
                .bias_dtype = DType(link.integer("bias_dtype")),
                .x = x.untyped_data(),
                .bias = link.weight(1),
                .y = link.out<float>(0),
                .independent = bool(link.integer("independent"))};
  if (const auto runs = link.attribute<ffi::Span<const int32_t>>("input_order"); runs.size() > 1) {
    if (runs.size() > Linear::kMostRuns) throw Error("a matrix's columns are in ", runs.size(), " runs");
    linear.run_shift = __builtin_ctz(extent(x, 1) / runs.size());
    std::copy(runs.begin(), runs.end(), linear.run);
  }
  return linear;
}

// A captured call. The last three arguments are a GPU's.
inline void run_experts(const Link& link, bool on_gpu, void* stream = nullptr, bool early = false,
                        const Prologue* prologue = nullptr) {
  const LayerBuffers buffers{link.operand(0), link.operand(1), link.operand(2), link.operand(3),
                             link.result(0),  link.result(1),  link.result(2)};
  Call captured = buffers.call();
  captured.stream = stream, captured.early = early, captured.prologue = prologue;
  buffers.check(link.pool(), on_gpu, captured);
  link.pool().run_captured(captured);
}

inline TakeRows decode_take_rows(const Link& link) {
  const ffi::AnyBuffer rows = link.result(0);
  return {.matrix = decode_bands(link, link.weight<char>(0), extent(rows, 1)),
          .count = extent(rows, 0),
          .ids = link.in<int32_t>(0),
          .dtype = dtype_of(rows),
          .rows = rows.untyped_data()};
}

inline AddNorm decode_add_norm(const Link& link) {
  const ffi::AnyBuffer x = link.operand(0);
  const int columns = x.dimensions().back();
  return {.rows = int(x.element_count() / columns),
          .columns = columns,
          .dtype = dtype_of(link.operand(2)),
          .normed_dtype = dtype_of(link.result(1)),
          .factor = link.number("factor"),
          .epsilon = link.number("epsilon"),
          .offset = link.number("offset"),
          .x = link.in<float>(0),
          .wide = link.in<float>(1),
          .narrow = link.in(2),
          .scale = link.weight(0),
          .total = link.out<float>(0),
          .normed = link.out(1)};
}

inline Attention decode_attention(const Link& link) {
  const ffi::AnyBuffer queries = link.operand(0), output = link.result(0);
  return {.sequences = extent(queries, 0),
          .tokens = extent(queries, 1),
          .heads = extent(queries, 2),
          .kv_heads = link.integer("kv_heads"),
          .key_size = extent(queries, 3),
          .value_size = extent(output, 3),
          .planes = extent(link.operand(1), 1),
          .table_pages = extent(link.operand(2), 1),
          .window = link.integer("window"),
          .splits = link.integer("splits"),
          .scale = link.number("scale"),
          .dtype = dtype_of(queries),
          .output_dtype = dtype_of(output),
          .queries = link.in(0),
          .cache = link.in(1),
          .table = link.in<int32_t>(2),
          .starts = link.in<int32_t>(3),
          .counts = link.in<int32_t>(4),
          .sinks = link.weight<float>(0),
          .gates = link.in<float>(5),
          .output = link.out(0),
          .partial = link.out<float>(1)};
}

}  // namespace jmo
