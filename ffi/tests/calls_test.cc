// Captured and hosted calls, on every route and store.
#include "cpu/tiers.h"
#include "tests/fixture.h"

namespace jmo::test {
namespace {

TEST(calls_match_float64_for_every_dtype_with_ragged_sizes_and_biases) {
  for (const DType dtype : kDTypes) {
    for (const Shape& shape : {make_shape(dtype, 50, 7, true), make_shape(dtype, 128, 70)}) {
      Rig rig({.shape = shape});
      for (const Handler handler : kHandlers) {
        rig.model.check(rig.run(handler, Batch(shape, 1, kExperts, 0)));
        rig.model.check(rig.run(handler, Batch(shape, kExactTokens, 2, 1, dtype)));
      }
    }
  }
}

TEST(calls_match_float64_for_every_activation) {
  for (const Activation& activation :
       {Activation{1.5957691f, 0.044715f, 0, INFINITY}, Activation{1.702f, 0, 1, 0.5f},
        Activation{.function = Activation::Function::kRelu}, Activation{.function = Activation::Function::kGelu},
        Activation{.function = Activation::Function::kSquaredRelu, .gated = false}}) {
    Shape shape = make_shape(DType::kFloat32, 50, 7, true);
    shape.activation = activation;
    Rig rig({.shape = shape});
    for (const Handler handler : kHandlers) rig.model.check(rig.run(handler, Batch(shape, 4, 3, 0)));
  }
}

TEST(bits_do_not_depend_on_handler_route_store_budget_threads_or_tier) {
  const Shape shape = make_shape();
  const Batch batch(shape, 5, 4, 1);
  Rig all_resident({.resident = kExperts, .threads = 1, .tier = "portable"});
  const Batch expected = all_resident.run(Handler::kCaptured, batch);
  all_resident.model.check(expected);
  const std::vector<std::string> tiers = available_tiers();
  int turn = 0;
  for (const Host host : kHosts) {
    for (const Misses misses : {Misses::kAuto, Misses::kCpu, Misses::kUpload}) {
      for (const int resident : {0, 1, 3, kExperts}) {
        const int threads = 1 + ++turn % 5;
        const std::string& tier = tiers[turn % tiers.size()];
        Rig rig({.resident = resident, .misses = misses, .host = host, .threads = threads, .tier = tier});
        for (const Handler handler : kHandlers) CHECK(rig.run(handler, batch).y == expected.y, "turn ", turn);
      }
    }
  }
}

TEST(a_long_hosted_call_passes_more_experts_than_staging_holds) {
  for (const Host host : kHosts) {
    for (const Misses misses : {Misses::kCpu, Misses::kUpload}) {
      Rig rig({.shape = make_shape(DType::kFloat16, 50, 7, true), .resident = 1, .misses = misses, .host = host});
      rig.faults->copy_delay_us = 300;
      Batch batch(rig.shape, 2 * kTokensAtOnce + 5, 2, 0);
      for (int token = 0; token < batch.tokens; ++token) batch.ids[2 * token] = 5;
      rig.model.check(rig.run(Handler::kHosted, batch));
    }
  }
}

TEST(calls_report_and_count_each_route) {
  const std::pair<Misses, Route> cases[] = {
      {Misses::kCpu, Route::kCpu}, {Misses::kUpload, Route::kUpload}, {Misses::kCallback, Route::kCallback}};
  for (const auto& [misses, route] : cases) {
    for (const Handler handler : kHandlers) {
      Rig rig({.misses = misses});
      const Batch batch = rig.run(handler, Batch(rig.shape, {6, 3, -1, 6, kExperts, 3, 7}));
      const Route hit = Route::kResident, none = Route::kNone;
      CHECK(batch.routes == std::vector({route, hit, none, route, none, hit, route}));
      rig.model.check(batch);
      auto stats = rig.pool->stats();
      CHECK(stats["hits"] == 2 && stats["misses"] == 3 && stats["hosted_calls"] == (handler == Handler::kHosted));
      CHECK(stats["uploads"] == (route == Route::kUpload ? 2 : 0) && stats["uploads"] + stats["cpu_experts"] == 2);
    }
  }
}

TEST(a_padding_row_of_nan_gives_zeros_and_leaves_the_rest_alone) {
  Rig rig;
  Batch batch(rig.shape, 3, 2, 0);
  batch.ids[2] = batch.ids[3] = -1, batch.weights[2] = batch.weights[3] = NAN;
  for (int i = 0; i < rig.shape.hidden; ++i) write_rounded(batch.dtype, batch.x.data(), rig.shape.hidden + i, NAN);
  for (const Handler handler : kHandlers) rig.model.check(rig.run(handler, batch));
}

TEST(a_call_with_no_tokens_does_nothing) {
  Rig rig;
  for (const Handler handler : kHandlers) rig.run(handler, Batch(rig.shape, 0, 2, 0));
  rig.check_whole();
}

TEST(the_largest_captured_call_fills_its_mailbox) {
  Rig rig({.shape = make_shape(DType::kBFloat16, 50, 7), .resident = 0});
  rig.model.check(rig.run(Handler::kCaptured, Batch(rig.shape, kExactTokens, kMaxChoices / kExactTokens, 0)));
}

// The board is pinned first, and then the store's chunks of two records.
TEST(after_a_refused_pin_only_what_is_pinned_is_uploaded) {
  for (const int pins : {0, 1, 4}) {
    Rig rig({.resident = 2, .misses = Misses::kUpload, .swaps = 4, .pins = pins, .shift_addresses = true});
    CHECK(!rig.pinned && rig.can_capture == (pins > 0));
    rig.pool->advance();
    const Batch batch = rig.run(Handler::kCaptured, Batch(rig.shape, {6, 2, 0, 5, 7, 6, 3}));
    rig.model.check(batch);
    for (int c = 0; c < batch.top_k; ++c) {
      const Route missed = pins && batch.ids[c] >= 2 * (pins - 1) ? Route::kCpu : Route::kUpload;
      CHECK(batch.routes[c] == (batch.ids[c] < 2 ? Route::kResident : missed), pins, " pins, choice ", c);
    }
    rig.queue(4, 0);
    CHECK(rig.pool->finish().at(0).failure.empty());
    rig.check_whole();
  }
}

TEST(dense_weights_are_found_by_their_index) {
  Rig rig;
  const char weights[2] = {};
  const int first = rig.pool->runtime().add_weight(weights), second = rig.pool->runtime().add_weight(weights + 1);
  CHECK(rig.pool->runtime().weight(first) == weights && rig.pool->runtime().weight(second) == weights + 1);
  for (const int index : {-1, 2}) CHECK_THROWS(rig.pool->runtime().weight(index), "lists no dense weight");
}

}  // namespace
}  // namespace jmo::test
