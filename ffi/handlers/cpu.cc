// XLA's custom calls on the CPU.
#include <map>

#include "cpu/combine.h"
#include "cpu/dense.h"
#include "cpu/tiers.h"
#include "handlers/handlers.h"
#include "handlers/operations.h"

namespace jmo {
namespace {

// As a failed call of the experts does, a failed read gives NaN and fails the pool.
void read_ngram_rows(const Link& link) {
  const NgramRows own = decode_ngram_rows(link);
  try {
    own.lookup.table.look_up(own.ngrams, own.count, own.dtype, own.rows);
  } catch (const Error& error) {
    link.pool().fail(error.what());
    memset(own.rows, 0xff, own.bytes());
  }
}

const std::map<std::string_view, void (*)(const Link&)> kOperations = {
    {"add_norm", [](const Link& link) { run_add_norm_on_cpu(decode_add_norm(link)); }},
    {"attention", [](const Link& link) { run_attention_on_cpu(decode_attention(link), link.workers()); }},
    {"experts", [](const Link& link) { run_experts(link, false); }},
    {"grouped_linear",
     [](const Link& link) {
       run_grouped_linear_on_cpu(decode_grouped_linear(link), link.input("x").extent(1), link.workers());
     }},
    {"linear", [](const Link& link) { run_linear_on_cpu(decode_linear(link), link.workers()); }},
    {"ngram_rows", read_ngram_rows},
    {"read_rows", [](const Link& link) { read_rows_on_cpu(decode_read_rows(link)); }},
    {"take_rows", [](const Link& link) { take_rows_on_cpu(decode_take_rows(link)); }},
    {"write_rows", [](const Link& link) { write_rows_on_cpu(decode_write_rows(link)); }}};

ffi::Error run_chain(ffi::Dictionary attributes, ffi::RemainingArgs arguments, ffi::RemainingRets results) {
  return guarded([&] {
    const Chain chain{attributes, arguments, results};
    for (int index = 0, links = chain.links(); index < links; ++index) {
      const Link link(chain, index);
      link.find_in(kOperations)(link);
    }
  });
}

ffi::Error combine(ffi::BufferR3<ffi::F32> rows, ffi::BufferR2<ffi::F32> weights, ffi::BufferR2<ffi::U8> routes,
                   ffi::Result<ffi::AnyBuffer> y) {
  return guarded([&] {
    const Choices choices(weights, routes, *y);
    combine_on_cpu(find_kernels(""), choices.shape, choices.call, rows.typed_data(), rows.typed_data());
  });
}

auto of_choices() { return with_choices(ffi::Ffi::Bind()); }
auto any_arguments() { return ffi::Ffi::Bind().Attrs().RemainingArgs().RemainingRets(); }
auto by_id() { return with_layer_call(ffi::Ffi::Bind().Attr<int64_t>("pool")); }
auto by_handle() { return with_layer_call(ffi::Ffi::Bind().Arg<ffi::AnyBuffer>()); }
auto backward() { return with_gradients(by_id()); }

}  // namespace

Handlers cpu_handlers() {
  return {{"jmo_captured", handler<LayerHandlers<int64_t>::captured, by_id>()},
          {"jmo_hosted", handler<LayerHandlers<int64_t>::hosted, by_id>()},
          {"jmo_backward", handler<LayerHandlers<int64_t>::backward, backward>()},
          {"jmo_hosted_by_handle", handler<LayerHandlers<ffi::AnyBuffer>::hosted, by_handle>()},
          {"jmo_combine", handler<combine, of_choices>()},
          {"jmo_chain", handler<run_chain, any_arguments>()}};
}

}  // namespace jmo
