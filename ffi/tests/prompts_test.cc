// Hosted calls that belong to a prompt: those that do not wait for their ids, and uploads that run a layer ahead.
#include "tests/fixture.h"

namespace jmo::test {
namespace {

struct OpenPrompt {
  OpenPrompt(Rig& rig, int room_slots) : rig(rig) {
    const std::vector<Range> room(room_slots > 0, room_slots ? rig.allocate(room_slots) : Range{});
    id = rig.pool->begin_prompt({&layers[0], &layers[1]}, room);
  }

  Batch run(int layer, Batch batch) {
    batch.layer = layer;
    Call call = batch.call();
    call.layer = &layers[layer];
    rig.pool->run_hosted(call);
    return batch;
  }

  Rig& rig;
  const int32_t layers[kLayers] = {0, 1};
  int64_t id;
};

TEST(a_resident_layer_of_a_prompt_does_not_wait_for_the_device) {
  Rig rig({.resident = kExperts, .timeout = kShortLimit});
  OpenPrompt prompt(rig, 0);
  rig.faults->hold_caller = true;
  rig.model.check(prompt.run(1, Batch(rig.shape, 20, 2, 0)));
  CHECK(rig.pool->stats()["routing_waits"] == 0 && rig.pool->stats()["hits"] == 0);
  CHECK(!rig.pool->close());  // The device has yet to write that call's routing.
}

TEST(calls_that_did_not_wait_are_counted_and_logged_in_their_order) {
  Rig rig({.resident = kExperts});
  OpenPrompt prompt(rig, 0);
  rig.run(Handler::kCaptured, Batch(rig.shape, {1}));
  prompt.run(1, Batch(rig.shape, {2, -1, kExperts, 3}));
  rig.run(Handler::kCaptured, Batch(rig.shape, {4}));
  CHECK(rig.pool->take_usage().expert == std::vector({1, kExperts + 2, kExperts + 3, 4}));
  prompt.run(0, Batch(rig.shape, {5, 6}));
  auto stats = rig.pool->stats();
  CHECK(stats["hits"] == 6 && stats["hosted_calls"] == 2 && stats["routing_waits"] == 0);
  rig.pool->end_prompt(prompt.id);
  rig.model.check(prompt.run(1, Batch(rig.shape, {5, 6})));
  CHECK(rig.pool->stats()["routing_waits"] == 1);
}

TEST(a_prompt_is_read_without_pinned_memory) {
  Rig rig({.resident = kExperts, .pins = 0});
  rig.model.check(OpenPrompt(rig, 0).run(1, Batch(rig.shape, 20, 2, 0)));
  CHECK(rig.pool->stats()["routing_waits"] == 1 && rig.pool->stats()["hits"] == 40);
}

TEST(the_next_layers_misses_cross_before_its_call_and_only_once) {
  Rig rig({.resident = 2, .misses = Misses::kUpload});
  const auto copies = [&] { return rig.pool->stats()["copies"]; };
  const Batch every(rig.shape, {0, 1, 2, 3, 4, 5, 6, 7});
  OpenPrompt prompt(rig, 6);
  CHECK(copies() == 3);
  const Batch first = prompt.run(0, every);
  rig.model.check(first);
  CHECK(std::ranges::count(first.routes, Route::kUpload) == 6 && copies() == 12);
  rig.model.check(prompt.run(1, every));
  auto stats = rig.pool->stats();
  CHECK(stats["copies"] == 12 && stats["uploads"] == 12 && stats["hits"] == 4 && stats["misses"] == 12);
}

TEST(running_ahead_changes_no_bit_under_swaps_late_copies_and_other_calls) {
  for (const Host host : kHosts) {
    for (const int room : {1, 2, 5, 40}) {
      Rig rig({.resident = 2, .misses = Misses::kUpload, .host = host, .shift_addresses = room == 5, .kept = 6});
      rig.faults->copy_delay_us = 200;
      OpenPrompt prompt(rig, room), second(rig, 0);
      for (int turn = 0; turn < 6; ++turn) {
        const int layer = turn == 4 ? 1 : turn % 2;  // Once it is not the layer that ran ahead.
        const Batch found = prompt.run(layer, Batch(rig.shape, 1 + 3 * turn, 2, turn));
        rig.queue(kExperts + 2 + turn, kExperts + turn);
        rig.pool->advance();
        CHECK(found.y == second.run(layer, found).y && found.y == rig.run(Handler::kHosted, found).y);
        rig.model.check(found);
        rig.pool->finish();
      }
      rig.pool->end_prompt(prompt.id), rig.pool->end_prompt(second.id);
      rig.check_whole();
    }
  }
}

TEST(a_record_is_not_reused_while_it_crosses_ahead) {
  Rig rig({.misses = Misses::kUpload, .host = Host::kOffloaded});
  rig.queue(4, 0);
  rig.pool->advance();
  std::this_thread::sleep_for(4 * kAWhile);  // for the swap's own copies
  rig.faults->hold_copies = true;
  OpenPrompt prompt(rig, 8);
  auto retired = std::async(std::launch::async, [&] { rig.pool->finish(); });
  auto ended = std::async(std::launch::async, [&] { rig.pool->end_prompt(prompt.id); });
  const bool waited = retired.wait_for(kAWhile) == std::future_status::timeout &&
                      ended.wait_for(kAWhile) == std::future_status::timeout;
  rig.faults->hold_copies = false;
  CHECK(waited);
  retired.get(), ended.get();
  rig.check_whole();
}

TEST(an_upload_ahead_that_fails_or_stalls_fails_the_pool) {
  for (const bool stalls : {false, true}) {
    Rig rig({.misses = Misses::kUpload, .timeout = kShortLimit});
    rig.faults->hold_copies = stalls;
    OpenPrompt prompt(rig, 8);
    rig.faults->copies_until_failure = stalls ? -1 : 1;
    CHECK(prompt.run(0, Batch(rig.shape, {0, 4, 5})).is_nan());
    CHECK_THROWS(rig.pool->end_prompt(prompt.id), stalls ? "did not finish" : "injected");
  }
}

TEST(tasks_cover_each_choice_once_in_pieces_and_the_rest_are_empty) {
  constexpr int kMany = ExpertList::kMost + 44, kPiece = 4;
  Shape shape = make_shape();
  shape.experts = kMany;
  Batch batch(shape, 150, 4, 0);
  for (int c = 0; c < 150; ++c) batch.ids[4 * c] = c % 3 ? kMany - 1 : c % 2 ? -1 : kMany;
  std::vector<uint32_t> order(600), counts(kMany, 7), ends(kMany, 7);
  uint32_t tally = 7;
  const SortedChoices sorted{order.data(), counts.data(), ends.data(), &tally};
  sort_by_expert(RemoteThreads{}, batch.call(), kMany, sorted);
  const char records[kMany] = {};
  std::vector<Located> experts;
  for (int id = 0; id < kMany; ++id) experts.push_back({id, records + id});
  std::vector<Task> tasks(kMany + 600 / kPiece, Task{.count = 1});
  in_lists(experts, [&](const ExpertList& list) {
    make_tasks(RemoteThreads{}, sorted, Kind{}, list, kPiece, tasks.data(), tasks.size());
  });
  std::vector<int> seen(600);
  for (const Task& task : tasks) {
    CHECK(task.count <= kPiece);
    for (const uint32_t c : std::span(order).subspan(task.first, task.count))
      CHECK(!seen[c]++ && task.part[kUp] == records + batch.ids[c]);
  }
  for (int c = 0; c < 600; ++c)
    CHECK(seen[c] == (c % 12 != 0) && seen[c] == is_computed(batch.routes[c]), "choice ", c);
}

// The workers are far from the first guess: slower to read, and quicker to multiply.
TEST(the_balance_finds_the_split_that_ends_soonest) {
  constexpr double kRecord = 1.7e6, kRead = 60e-6, kMultiply = 2e-6;
  for (const double pcie : {1 / 54e9, 1 / 12e9}) {
    Balance balance(14);
    std::vector<Miss> misses;
    for (int id = 0; id < 100; ++id) misses.push_back({0, id, kOnDisk, 1 + id * 37u % 100});
    const auto on_cpu = [&](size_t taken) { return taken * kRead + taken * (taken + 1) / 2 * kMultiply; };
    const auto time = [&](size_t taken) { return std::max(on_cpu(taken), (110 - taken) * kRecord * pcie); };
    size_t taken = 0, best = 0;
    for (int call = 0; call < 20; ++call) {
      taken = balance.divide(misses, {kRecord, 0, pcie, 10, 4096});
      balance.learn(Seconds(on_cpu(taken)));
    }
    for (size_t other = 0; other <= misses.size(); ++other) best = time(other) < time(best) ? other : best;
    CHECK(time(taken) < 1.03 * time(best), taken, " against ", best);
    for (size_t i = 0; i < taken; ++i) CHECK(misses[i].choices == i + 1);
    CHECK(balance.divide(misses, {kRecord, 0, pcie, 10, 9}) == 3);
  }
}

}  // namespace
}  // namespace jmo::test
