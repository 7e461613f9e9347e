// The life of a slot: nothing is published before it is whole, or reused while it can be read.
#include <random>

#include "tests/fixture.h"

namespace jmo::test {
namespace {

TEST(a_swap_is_not_published_before_its_copy_ends) {
  for (const Host host : kHosts) {
    Rig rig({.host = host});
    rig.faults->hold_copies = true;
    rig.queue(4, 0);
    CHECK(rig.advance_for(kAWhile).empty());
    for (const Handler handler : kHandlers) {
      const Batch batch = rig.run(handler, Batch(rig.shape, {0, 4}));
      CHECK(batch.routes == std::vector({Route::kResident, Route::kCpu}));
      rig.model.check(batch);
    }
    rig.faults->hold_copies = false;
    CHECK(rig.pool->finish().at(0).failure.empty());
    for (const Handler handler : kHandlers) {
      CHECK(rig.run(handler, Batch(rig.shape, {0, 4})).routes == std::vector({Route::kCpu, Route::kResident}));
    }
    rig.check_whole();
  }
}

// A captured call holds a lane, and a hosted one a Ledger::Reader.
TEST(a_slot_is_not_reused_while_an_older_call_runs) {
  for (const Host host : kHosts) {
    for (const Handler handler : kHandlers) {
      Rig rig({.host = host});
      const Place slot = rig.pool->places()[0];
      PausedCall call(rig, handler, Batch(rig.shape, {0, 4}));
      rig.queue(4, 0);
      CHECK(rig.advance_for(kTimeLimit).size() == 1 && !rig.resident(0));
      rig.queue(5, 1);
      CHECK(rig.advance_for(kAWhile).empty());
      rig.model.check(call.finish());
      CHECK(rig.pool->finish().size() == 1 && rig.pool->places()[5] == slot);
      rig.check_whole();
    }
  }
}

TEST(a_call_that_began_after_a_swap_does_not_hold_its_slot_back) {
  for (const Handler handler : kHandlers) {
    Rig rig;
    PausedCall older(rig, handler, Batch(rig.shape, {0, 1}));
    rig.queue(4, 0);
    CHECK(rig.advance_for(kTimeLimit).size() == 1);
    older.finish();
    PausedCall newer(rig, handler, Batch(rig.shape, {4, 1}));
    rig.queue(5, 1);
    CHECK(rig.advance_for(kTimeLimit / 2).size() == 1);
    rig.model.check(newer.finish());
  }
}

// With four spare slots, two are lent to captured calls.
TEST(an_upload_through_a_lent_slot_is_kept_but_not_before_its_call_leaves) {
  for (const Host host : {Host::kAll, Host::kOffloaded}) {
    Rig rig({.misses = Misses::kUpload, .host = host, .swaps = 4});
    rig.pool->advance();
    PausedCall call(rig, Handler::kCaptured, Batch(rig.shape, {0, 4}));
    CHECK(poll_until(kTimeLimit, [&] { return !rig.pool->take_usage().call.empty(); }));  // It logs after it claims.
    rig.queue(4, 1);
    CHECK(rig.advance_for(kAWhile).empty());
    rig.model.check(call.finish());
    CHECK(rig.pool->finish().at(0).failure.empty() && rig.pool->stats().at("kept_uploads") == 1);
    rig.check_whole();
  }
}

// The first slots, those of layer 0, go back to their owner while a call has read their places or claimed a lent slot.
TEST(withdrawn_slots_are_left_by_their_experts_and_by_every_call) {
  for (const Host host : kHosts) {
    for (const Handler handler : kHandlers) {
      Rig rig({.misses = Misses::kUpload, .host = host, .swaps = 4, .evictions = 2});
      const Range all{rig.device_memory[0].get(), (kLayers * 4 + 4) * rig.model.kind.record_bytes()};
      rig.queue(-1, 2), rig.queue(-1, 3);
      CHECK(rig.pool->finish().size() == 2);
      rig.add_slots(kLayers * 4 + 4);
      PausedCall call(rig, handler, Batch(rig.shape, {0, 4}));
      auto withdrawal = std::async(std::launch::async, [&] { rig.pool->withdraw({&all, 1}); });
      CHECK(withdrawal.wait_for(kAWhile) == std::future_status::timeout);
      rig.model.check(call.finish());
      withdrawal.get();
      memset(all.start, 0xff, all.bytes);
      rig.pool->reserve(std::vector{4});
      rig.queue(2, -1), rig.queue(3, -1), rig.queue(5, 0);
      CHECK(rig.pool->finish().size() == 3 && rig.resident(2) && rig.resident(5));
      rig.check_whole();
      CHECK(std::all_of(all.start, all.start + all.bytes, [](char byte) { return byte == char(0xff); }));
    }
  }
}

TEST(a_ledger_reader_holds_its_places_until_its_event) {
  Ledger ledger;
  ledger.resize(1, {1, 1});
  const auto event = std::make_shared<HostEvent>();
  const Change change{0, kOnDisk, 64};
  uint64_t epoch;
  {
    Ledger::Reader reader(ledger, 0, 1);
    epoch = ledger.apply({&change, 1});
    CHECK(reader[0] == kOnDisk && ledger.place(0) == 64);
    reader.extend_to(event);
  }
  CHECK(ledger.has_readers_before(epoch));
  event->set();
  CHECK(!ledger.has_readers_before(epoch));
}

TEST(any_failed_copy_cancels_only_its_swap) {
  // A swap is one copy, and one more to write back.
  const std::pair<Host, int> cases[] = {{Host::kAll, 1}, {Host::kOffloaded, 2}, {Host::kDisk, 2}};
  for (const auto& [host, copies] : cases) {
    Rig rig({.host = host, .kept = 1});
    const std::vector<Place> before = rig.pool->places();
    rig.faults->copy_delay_us = 200;
    // More failures than there are spare slots or records, so that a leak of either shows.
    for (int attempt = 0; attempt < 24; ++attempt) {
      rig.faults->copies_until_failure = attempt % copies;
      rig.queue(4, 0);
      CHECK(contains(rig.pool->finish().at(0).failure, "injected"));
      CHECK(rig.pool->places() == before);
    }
    rig.check_whole();
    rig.queue(4, 0);
    CHECK(rig.pool->finish().at(0).failure.empty() && rig.resident(4));
    rig.check_whole();
  }
}

TEST(an_impossible_move_is_refused_and_does_no_harm) {
  Rig rig;
  rig.queue(4, 0);
  const std::pair<int, int> moves[] = {{1, 2}, {5, 6}, {4, 1}, {5, 0}, {kAllExperts, 1}, {5, kAllExperts}, {-7, 1}};
  for (const auto& move : moves) CHECK_THROWS(rig.queue(move.first, move.second), "cannot swap");
  CHECK(rig.pool->finish().size() == 1);
  rig.check_whole();
}

TEST(a_refused_edit_fails_the_pool) {
  Rig rig;
  rig.pool->evict(0);  // Meant for loading, so it changes the host's map and not the device's.
  rig.queue(0, 1);
  CHECK_THROWS(rig.pool->finish(), "map differs");
  for (const Handler handler : kHandlers) CHECK(rig.run(handler, Batch(rig.shape, {0, 1})).is_nan());
}

void call_while_swapping(Host host, Misses misses, int kept = 0) {
  constexpr int kCallers = kMailboxes + 2, kSwaps = 48, kAtOnce = 4;
  Rig rig({.misses = misses, .host = host, .threads = 3, .swaps = kAtOnce, .kept = kept});
  std::vector<Batch> batches, expected;
  for (int seed = 0; seed < 7; ++seed) {
    expected.push_back(rig.run(Handler::kHosted, batches.emplace_back(rig.shape, 1 + seed % 3, 3, seed)));
    rig.model.check(expected.back());
  }
  rig.faults->copy_delay_us = 100;
  std::atomic<int> calls = 0;
  const auto keep_calling = [&](std::stop_token stop, int turn) {
    for (; !stop.stop_requested(); ++turn, ++calls) {
      const int i = turn % batches.size();
      CHECK(rig.run(kHandlers[turn % 3 == 0], batches[i]).y == expected[i].y);
    }
  };
  std::vector<std::future<void>> results;
  std::vector<std::jthread> callers;
  for (int i = 0; i < kCallers; ++i) {
    std::packaged_task<void(std::stop_token, int)> task(keep_calling);
    results.push_back(task.get_future());
    callers.emplace_back(std::move(task), i);
  }
  std::mt19937 random(0);
  for (int swaps = 0; swaps < kSwaps; swaps += kAtOnce) {
    std::vector<int> experts[2];
    for (int e = 0; e < kAllExperts; ++e) experts[rig.resident(e)].push_back(e);
    for (auto& list : experts) std::shuffle(list.begin(), list.end(), random);
    std::vector<float> scores(kAllExperts);
    std::ranges::generate(scores, std::ref(random));
    rig.pool->rank(scores);
    for (int i = 0; i < kAtOnce; ++i) rig.queue(experts[0][i], experts[1][i]);
    // Not finish(), so that the next swaps are queued while these retire.
    for (int ended = 0; ended < kAtOnce;) {
      const std::vector<Outcome> outcomes = rig.advance_for(kTimeLimit);
      CHECK(!outcomes.empty());
      for (const Outcome& outcome : outcomes) CHECK(outcome.failure.empty(), outcome.failure), ++ended;
    }
    rig.pool->take_usage(), rig.pool->stats();
  }
  callers.clear();
  for (auto& result : results) result.get();
  CHECK(calls > 0);
  rig.pool->finish();
  rig.check_whole();
}

TEST(threads_get_the_same_bits_while_swaps_run) {
  for (const Host host : kHosts) {
    for (const Misses misses : {Misses::kCpu, Misses::kUpload}) call_while_swapping(host, misses);
  }
  for (const Misses misses : {Misses::kCpu, Misses::kUpload}) call_while_swapping(Host::kDisk, misses, 4);
}

}  // namespace
}  // namespace jmo::test
