// The three tiers of a store on disk: what RAM keeps, and what a captured call waits for.
#include "tests/fixture.h"

namespace jmo::test {
namespace {

// Experts 0 to 3 of each layer have slots, 4 and 5 of the first are in RAM, and the rest are on disk.
constexpr int kKept = 2;

Setup tiers(Misses misses = Misses::kCpu, Seconds timeout = kTimeLimit) {
  return {.misses = misses, .host = Host::kDisk, .timeout = timeout, .kept = kKept};
}

std::vector<int> in_ram(Rig& rig) {
  const std::vector<Place> places = rig.pool->places();
  std::vector<int> experts;
  for (int e = 0; e < kAllExperts; ++e) {
    if (!is_resident(places[e]) && places[e] != kOnDisk) experts.push_back(e);
  }
  return experts;
}

size_t records_read(Rig& rig) { return rig.pool->stats()["bytes_read"] / rig.model.kind.record_bytes(); }

// The first is the hottest, and those that are not named are all cold.
void rank(Rig& rig, const std::vector<int>& experts) {
  std::vector<float> scores(kAllExperts);
  for (size_t i = 0; i < experts.size(); ++i) scores[experts[i]] = experts.size() - i;
  rig.pool->rank(scores);
}

TEST(a_call_on_slots_and_ram_does_not_wait_for_the_disk) {
  Rig rig(tiers(Misses::kUpload));
  rig.faults->hold_reads = true;
  auto from_disk =
      std::async(std::launch::async, [&] { return rig.run(Handler::kCaptured, Batch(rig.shape, {5, 6})); });
  for (const Handler handler : kHandlers) {
    const Batch batch = rig.run(handler, Batch(rig.shape, {0, 4, 5}));
    CHECK(batch.routes == std::vector({Route::kResident, Route::kUpload, Route::kUpload}));
    rig.model.check(batch);
  }
  const bool waited = from_disk.wait_for(kAWhile) == std::future_status::timeout;
  rig.faults->hold_reads = false;
  const Batch batch = from_disk.get();
  CHECK(waited && batch.routes == std::vector({Route::kUpload, Route::kCpu}));
  rig.model.check(batch);
  CHECK(records_read(rig) == 1 && rig.pool->stats()["hosted_calls"] == 1);
}

TEST(ram_keeps_the_hottest_of_what_was_read_and_reads_it_only_once) {
  Rig rig(tiers());
  rank(rig, {6, 5, 7, 4});
  rig.model.check(rig.run(Handler::kCaptured, Batch(rig.shape, {6, 7})));
  rig.pool->finish();
  CHECK(in_ram(rig) == std::vector({5, 6}));
  rig.model.check(rig.run(Handler::kCaptured, Batch(rig.shape, {5, 6})));
  CHECK(records_read(rig) == 2);
  rig.check_whole();
}

TEST(a_swap_trades_places_with_ram_and_reads_nothing) {
  Rig rig(tiers());
  rig.faults->hold_reads = true;
  rig.queue(4, 0);
  CHECK(rig.pool->finish().at(0).failure.empty() && in_ram(rig) == std::vector({0, 5}));
  rig.model.check(rig.run(Handler::kCaptured, Batch(rig.shape, {0, 4, 5})));
}

// As when a prompt borrows slots, with more evictions than there are records to pass through.
TEST(evicted_experts_push_colder_ones_out_of_ram_and_the_hottest_return) {
  Rig rig(tiers());
  const std::vector<int> evicted{3, 2, 1, 0, 8, 9, 10, 11};
  rank(rig, {0, 1, 2, 3, 8, 9, 10, 11, 14, 7});
  for (const int expert : evicted) rig.queue(-1, expert);
  CHECK(rig.pool->finish().size() == evicted.size() && in_ram(rig) == std::vector({0, 1}) && !records_read(rig));
  for (const int expert : evicted) rig.queue(expert, -1);
  CHECK(rig.pool->finish().size() == evicted.size());
  CHECK(poll_until(kTimeLimit, [&] { return rig.pool->finish(), in_ram(rig) == std::vector({7, 14}); }));
  rig.check_whole();
}

TEST(a_record_that_left_the_map_is_not_reused_while_an_older_call_runs) {
  for (const Handler handler : kHandlers) {
    Rig rig(tiers(Misses::kUpload));
    std::vector<char> record(rig.model.kind.record_bytes());
    PausedCall call(rig, handler, Batch(rig.shape, {0, 4}));
    rank(rig, {6, 5});
    rig.pool->read_record(6, record.data());
    rig.pool->advance();
    CHECK(in_ram(rig) == std::vector({5, 6}));
    for (int e = kExperts + 4; e < kAllExperts; ++e) rig.pool->read_record(e, record.data());
    rig.model.check(call.finish());
  }
}

// Only a GPU's hosted call ends its loans before their copies, so this plays that part.
TEST(a_record_is_not_reused_while_it_is_uploaded) {
  Rig rig;
  const auto backend = rig.pool->runtime().backend();
  const Layers layers{rig.shape, std::vector(kLayers, rig.model.kind), {{rig.model.kind.record_bytes()}}};
  const auto store = make_disk_store(*backend, layers, {.host = Host::kDisk});
  for (int e = 0; e < kAllExperts; ++e) store->add(e, rig.model.in_file(e));
  store->seal(std::vector{RecordCache::kFewestPassing}, std::vector{0});
  std::vector<char> slot(rig.model.kind.record_bytes());
  const std::unique_ptr<Stream> stream = backend->new_stream();
  Traffic traffic;
  rig.faults->hold_copies = true;
  store->borrow(0, kOnDisk, true)->upload(slot.data(), *stream, traffic, kTimeLimit);
  for (int e = 1; e < kAllExperts; ++e) store->borrow(e, kOnDisk, true)->record();
  rig.faults->hold_copies = false;
  stream->record()->wait(kTimeLimit, "an upload");
  CHECK(slot == rig.model.record(0));
}

// Swaps and a hosted call take all the records that they may, and their copies never end.
TEST(the_workers_always_have_a_record_to_read_into) {
  Rig rig({.resident = 3, .misses = Misses::kUpload, .host = Host::kDisk, .swaps = 6, .timeout = 4 * kShortLimit});
  rig.faults->hold_copies = true;
  for (int i = 0; i < 3; ++i) rig.queue(kExperts + 3 + i, kExperts + i);
  rig.pool->advance();
  auto hosted = std::async(std::launch::async, [&] { return rig.run(Handler::kHosted, Batch(rig.shape, {3, 4, 5})); });
  CHECK(poll_until(kTimeLimit, [&] { return rig.pool->stats()["copies"] > 0; }));
  const Batch batch = rig.run(Handler::kCaptured, Batch(rig.shape, {7, 6, 5, 4, 3}));
  rig.faults->hold_copies = false;
  rig.model.check(batch);
  rig.model.check(hosted.get());
}

TEST(a_slow_read_fails_the_pool_by_name_and_keeps_it_from_being_freed) {
  for (const Handler handler : kHandlers) {
    Setup setup = tiers(Misses::kCpu, kShortLimit);
    setup.threads = 1;  // The caller must not be the one who reads.
    Rig rig(setup);
    rig.faults->hold_reads = true;
    CHECK(rig.run(handler, Batch(rig.shape, {0, 4, 6})).is_nan());
    CHECK_THROWS(rig.pool->check(), "a read from disk did not finish");
    CHECK(!rig.pool->close());
    rig.faults->hold_reads = false;
    CHECK(poll_until(kTimeLimit, [&] { return rig.pool->close(); }));
  }
}

TEST(a_long_prompt_reads_the_next_layer_before_its_call) {
  Rig rig({.resident = 6, .host = Host::kDisk});
  const int32_t layers[kLayers] = {0, 1};
  rig.pool->begin_prompt({&layers[0], &layers[1]}, {});
  for (const int layer : layers) {
    Batch batch(rig.shape, kExperts, kExperts, layer);
    batch.layer = layer;
    Call call = batch.call();
    call.layer = &layers[layer];
    rig.pool->run_hosted(call);
    rig.model.check(batch);
    CHECK(poll_until(kTimeLimit, [&] { return records_read(rig) == 4; }));
    rig.faults->hold_reads = true;
  }
}

}  // namespace
}  // namespace jmo::test
