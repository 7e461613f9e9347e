// The arguments of the kernels around attention to pooled entries.
#pragma once

#include "cuda/attention.h"
#include "cuda/compressed.h"
#include "handlers/operations.h"

namespace jmo {

inline Indexer decode_best_groups(const Link& link) {
  const Array queries = link.input("queries"), projected = link.input("projected"), scores = link.result("scores");
  const Array table = link.early("table");
  return {.sequences = queries.extent(0),
          .tokens = queries.extent(1),
          .heads = queries.extent(2),
          .size = queries.extent(3),
          .group = link.integer("group"),
          .top_groups = link.integer("top_groups"),
          .table_pages = table.extent(1),
          .most_groups = scores.extent(1),
          .scored_at_once = scores.extent(0),
          .dtype = queries.dtype(),
          .table = table,
          .starts = link.early("starts"),
          .counts = link.early("counts"),
          .pooled = decode_pages(link, "pooled", link.input("pooled")),
          .queries = queries,
          .scores = scores,
          .slots = link.result("slots"),
          .weights = static_cast<const float*>(projected) + link.integer("first"),
          .weights_stride = projected.extent(-1),
          .lists_groups = !link.flag("of_tokens")};
}

inline HeadsToCache decode_heads_to_cache(const Link& link) {
  const Array queries = link.result("queries"), for_index = link.result("index_queries"), turns = link.early("turns");
  const Array projected = link.input("projected"), keys = link.input("keys");
  return {.tokens = keys.rows(),
          .heads = queries.extent(2),
          .size = queries.extent(3),
          .index_heads = for_index.given() ? for_index.extent(2) : 0,
          .index_size = for_index.given() ? for_index.extent(3) : 0,
          .rotated = turns.extent(-1),
          .stride = projected.extent(-1),
          .key_stride = keys.extent(-1),
          .dtype = queries.dtype(),
          .epsilon = link.number("epsilon"),
          .projected = projected,
          .keys = keys,
          .slots = link.early("slots"),
          .turns = turns,
          .key_norm = link.weight("key_norm"),
          .pages = decode_written_pages(link, "pages"),
          .queries = queries,
          .index_queries = for_index};
}

inline Compress decode_compress(const Link& link) {
  const Array projected = link.input("projected"), recent = link.state("recent"), turns = link.early("turns");
  const Array position_bias = link.weight("position_bias");
  return {.tokens = projected.rows(),
          .group = position_bias.extent(0),
          .width = position_bias.extent(1),
          .capacity = recent.extent(1),
          .rotated = turns.given() ? turns.extent(-1) : 0,
          .epsilon = link.number("epsilon"),
          .projected = projected,
          .rows = link.early("rows"),
          .positions = link.early("positions"),
          .slots = link.early("slots"),
          .turns = turns,
          .position_bias = position_bias,
          .norm = link.weight("norm"),
          .norm_bias = link.weight("norm_bias"),
          .pages = decode_written_pages(link, "pages"),
          .recent = recent};
}

}  // namespace jmo
