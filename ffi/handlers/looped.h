// The arguments of the operations in cuda/looped.h.
#pragma once

#include "cuda/looped.h"
#include "handlers/chain.h"

namespace jmo {

inline ShortConvolution decode_short_convolution(const Link& link) {
  const Array x = link.input("x"), ring = link.state("ring");
  return {.tokens = x.rows(),
          .channels = ring.extent(2),
          .taps = link.integer("taps"),
          .heads = link.integer("heads"),
          .stride = x.extent(-1),
          .places = ring.extent(1),
          .dtype = x.dtype(),
          .gain = link.number("gain"),
          .x = x,
          .rows = link.early("rows"),
          .positions = link.early("positions"),
          .kernel = link.weight("kernel"),
          .ring = ring,
          .y = link.result("y")};
}

inline DepthMix::Slots decode_slots(const int32_t* first, const int32_t* end) {
  if (end - first > DepthMix::kMostSources) throw Error("the slots' kernel cannot attend to ", end - first, " of them");
  DepthMix::Slots slots{.count = int(end - first)};
  std::copy(first, end, slots.at);
  return slots;
}

inline DepthMix decode_depth_mix(const Link& link) {
  const Array x = link.input("x"), queries = link.weight("queries"), norms = link.weight("norms");
  const Array inner = link.result("inner");
  const Array outputs[] = {link.result("output_0"), link.result("output_1"), link.result("output_2")};
  const int hidden = outputs[0].extent(-1);
  // How many sources there are, then their slots, and then those of the messages.
  const auto slots = link.attribute<ffi::Span<const int32_t>>("slots");
  const int32_t* const messages = slots.begin() + 1 + slots[0];
  return {.tokens = x.rows(),
          .hidden = hidden,
          .slots = x.extent(-1) / hidden,
          .outputs = int(std::ranges::count_if(outputs, &Array::given)),
          .queries_given = queries.given() ? queries.rows() : 0,
          .norms_given = norms.extent(0) / hidden,
          .rank = inner.given() ? inner.extent(-1) : 0,
          .slot = link.integer("slot"),
          .replaces = link.flag("replaces"),
          .sources = decode_slots(slots.begin() + 1, messages),
          .messages = decode_slots(messages, slots.end()),
          .dtype = norms.dtype(),
          .epsilon = link.number("epsilon"),
          .slot_epsilon = link.number("slot_epsilon"),
          .x = x,
          .term = link.input("term"),
          .queries = queries,
          .message_queries = link.weight("message_queries"),
          .norms = norms,
          .down = link.weight("down"),
          .forget = link.weight("forget"),
          .admit = link.weight("admit"),
          .total = link.result("total"),
          .output = {outputs[0], outputs[1], outputs[2]},
          .pairs = link.result("pairs"),
          .normed_pairs = link.result("normed_pairs"),
          .inner = inner};
}

inline RelativeHeads decode_relative_heads(const Link& link) {
  const Array own = link.input("own"), keys = link.input("keys");
  const Array query_scale = link.weight("query_scale"), table = link.weight("table");
  if (query_scale.extent(1) != RelativeHeads::kSize)
    throw Error("the biases' kernel takes no heads of ", query_scale.extent(1), " columns");
  return {.tokens = own.rows(),
          .heads = query_scale.extent(0),
          .kv_heads = keys.extent(-1) / RelativeHeads::kSize,
          .relative_size = table.extent(0),
          .reach = table.extent(1),
          .stride = own.extent(-1),
          .floor = link.integer("floor"),
          .dtype = table.dtype(),
          .longest = link.number("longest"),
          .longest_relative = link.number("longest_relative"),
          .epsilon = link.number("epsilon"),
          .growth = link.number("growth"),
          .own = own,
          .keys = keys,
          .values = link.input("values"),
          .positions = link.early("positions"),
          .query_scale = query_scale,
          .relative_scale = link.weight("relative_scale"),
          .table = table,
          .projected = link.result("projected"),
          .sinks = link.result("sinks"),
          .biases = link.result("biases")};
}

}  // namespace jmo
