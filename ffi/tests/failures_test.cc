// A failure reaches the caller by name, within the limit, and never as a plausible answer.
#include "tests/fixture.h"

namespace jmo::test {
namespace {

void check_failed_for_good(Rig& rig, const char* reason) {
  CHECK_THROWS(rig.pool->check(), reason);
  for (const Handler handler : kHandlers) CHECK(rig.run(handler, Batch(rig.shape, {0, 1})).is_nan());
  CHECK_THROWS(rig.queue(5, 1), reason);
  CHECK_THROWS(rig.pool->advance(), reason);
}

// Faults strike only the workers' own threads, and the caller may take every piece of a call before they wake.
void call_until_nan(Rig& rig, Handler handler, const Batch& batch) {
  rig.faults->piece_delay_us = 200;
  CHECK(poll_until(kTimeLimit, [&] {
    const Batch result = rig.run(handler, batch);
    if (!result.is_nan()) rig.model.check(result);
    return result.is_nan();
  }));
}

TEST(a_layer_out_of_range_fails_the_pool) {
  for (const Handler handler : kHandlers) {
    for (const int layer : {-1, kLayers}) {
      Rig rig;
      Batch batch(rig.shape, {0, 4});
      batch.layer = layer;
      CHECK(rig.run(handler, batch).is_nan());
      check_failed_for_good(rig, "layer");
    }
  }
}

TEST(a_call_too_large_to_capture_fails_the_pool) {
  for (const auto& [tokens, top_k] : {std::pair{kExactTokens + 1, 1}, {1, kMaxChoices + 1}}) {
    Rig rig;
    CHECK(rig.run(Handler::kCaptured, Batch(rig.shape, tokens, top_k, 0)).is_nan());
    check_failed_for_good(rig, "cannot be captured");
  }
}

TEST(a_worker_that_throws_fails_the_pool) {
  for (const Handler handler : kHandlers) {
    for (const int resident : {0, kExperts}) {
      Rig rig({.resident = resident});
      rig.faults->workers_throw = true;
      call_until_nan(rig, handler, Batch(rig.shape, 2, 4, 0));
      check_failed_for_good(rig, "injected");
    }
  }
}

// The call's buffers are freed before the worker wakes, so AddressSanitizer sees any late use of them.
TEST(a_worker_that_stalls_fails_the_pool_and_keeps_it_from_being_freed) {
  for (const Handler handler : kHandlers) {
    for (const int resident : {0, kExperts}) {
      Rig rig({.resident = resident, .timeout = kShortLimit});
      rig.faults->hold_workers = true;
      call_until_nan(rig, handler, Batch(rig.shape, 2, 4, 0));
      check_failed_for_good(rig, "no progress");
      CHECK(!rig.pool->close());
      rig.faults->hold_workers = false;
      CHECK(poll_until(kTimeLimit, [&] { return rig.pool->close(); }));
    }
  }
}

// In each phase the caller ends up waiting for one piece, and between the two waits it works for longer than the limit.
TEST(the_limit_counts_only_time_without_progress) {
  struct Slow final : Work {
    explicit Slow(Workers& workers) : workers(&workers) {}
    int next_phase(int) override { return started = 0, worker_started = false, ++phase <= 2 ? pieces : 0; }
    void run(const Kernels&, int) override {
      const bool is_caller = std::this_thread::get_id() == caller;
      ++started;
      if (is_caller) {
        poll_until(kTimeLimit, [&] { return workers->expect_mail(), worker_started.load(); });
      } else {
        worker_started = true;
        poll_until(kTimeLimit, [&] { return started == pieces; });
      }
      std::this_thread::sleep_for(is_caller ? kShortLimit / 8 : kShortLimit / 4);
    }
    Workers* const workers;
    const std::thread::id caller = std::this_thread::get_id();
    const int pieces = 12;
    int phase = 0;
    std::atomic<int> started;
    std::atomic<bool> worker_started;
  };
  Rig rig({.timeout = kShortLimit});
  rig.pool->runtime().workers().run(std::make_shared<Slow>(rig.pool->runtime().workers()));
}

TEST(an_upload_that_fails_or_stalls_fails_the_pool) {
  for (const Host host : kHosts) {
    for (const bool stalls : {false, true}) {
      Rig rig({.misses = Misses::kUpload, .host = host, .timeout = stalls ? kShortLimit : kTimeLimit});
      rig.faults->hold_copies = stalls, rig.faults->copies_until_failure = stalls ? -1 : 1;
      CHECK(rig.run(Handler::kHosted, Batch(rig.shape, {0, 4, 5})).is_nan());
      check_failed_for_good(rig, stalls ? "did not finish" : "injected");
    }
  }
}

TEST(a_hosted_call_behind_work_that_never_ends_fails_within_the_limit) {
  Rig rig({.timeout = kShortLimit});
  rig.faults->hold_caller = true;
  CHECK(rig.run(Handler::kHosted, Batch(rig.shape, {0, 4})).is_nan());
  check_failed_for_good(rig, "work before a call did not finish");
}

TEST(waiting_for_a_stuck_swap_ends_within_the_limit) {
  Rig rig({.timeout = kShortLimit});
  rig.faults->hold_copies = true;
  rig.queue(4, 0);
  CHECK_THROWS(rig.pool->finish(), "no swap made progress");
  CHECK(rig.resident(0) && !rig.resident(4));
}

TEST(a_short_read_cancels_a_swap_and_fails_a_call) {
  constexpr int kLast = kAllExperts - 1;
  const Shape shape = make_shape(DType::kFloat16, 50, 7, true);
  for (const Handler handler : kHandlers) {
    for (const Misses misses : {Misses::kCpu, Misses::kUpload}) {
      Rig rig({.shape = shape, .misses = misses, .host = Host::kDisk});
      rig.model.truncate_file_in(kLast);
      for (int attempt = 0; attempt < 5; ++attempt) {
        rig.queue(kLast, 0);
        CHECK(contains(rig.pool->finish().at(0).failure, "ends before byte") && rig.resident(0));
      }
      Batch batch(shape, {0, 4, 5, 6});
      batch.layer = kLayers - 1;
      rig.model.write_file();
      rig.model.check(rig.run(handler, batch));
      rig.model.truncate_file_in(kLast);
      batch.ids[1] = kLast % kExperts;
      CHECK(rig.run(handler, batch).is_nan());
      check_failed_for_good(rig, "ends before byte");
    }
  }
}

}  // namespace
}  // namespace jmo::test
