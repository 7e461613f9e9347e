// Closing waits for whatever can still touch the pool's memory.
#include "pool/registry.h"
#include "tests/fixture.h"

namespace jmo::test {
namespace {

bool is_pending(const std::future<bool>& result) { return result.wait_for(kAWhile) == std::future_status::timeout; }

TEST(close_lets_a_running_call_finish_and_turns_later_ones_away) {
  for (const Handler handler : kHandlers) {
    Rig rig;
    PausedCall call(rig, handler, Batch(rig.shape, {0, 4}));
    auto closed = std::async(std::launch::async, [&] { return rig.pool->close(); });
    CHECK(is_pending(closed));
    rig.model.check(call.finish());
    CHECK(closed.get());
    CHECK(rig.run(handler, Batch(rig.shape, {0, 4})).is_nan());
    CHECK_THROWS(rig.pool->check(), "closed");
    CHECK(rig.pool->close());
  }
}

TEST(close_waits_for_copies_and_drops_queued_swaps) {
  for (const Host host : kHosts) {
    Rig rig({.host = host});
    rig.faults->hold_copies = true;
    rig.queue(4, 0), rig.queue(5, 1);
    rig.pool->advance();
    auto closed = std::async(std::launch::async, [&] { return rig.pool->close(); });
    CHECK(is_pending(closed));
    rig.faults->hold_copies = false;
    CHECK(closed.get() && rig.resident(1));
  }
}

TEST(close_gives_up_on_a_stuck_copy) {
  Rig rig({.timeout = kShortLimit});
  rig.faults->hold_copies = true;
  rig.queue(4, 0);
  rig.pool->advance();
  CHECK(!rig.pool->close());
}

TEST(a_graph_replayed_after_close_touches_only_the_control_block) {
  Bare bare;
  bare.control.status = kClosed;
  bare.view.board = nullptr, bare.view.map = nullptr, bare.view.mail = nullptr;
  Batch batch(bare.view.shape, 2, 2, 0);
  for (int replay = 0; replay < 2 * kLanes; ++replay) CHECK(bare.plan(batch).status == kClosed);
}

TEST(close_frees_a_pool_under_callers_and_its_id_is_never_reused) {
  int64_t last_id = 0;
  for (int round = 0; round < 6; ++round) {
    Rig rig;
    const std::weak_ptr<Pool> pool = rig.pool;
    const int64_t id = register_pool(std::move(rig.pool));
    CHECK(std::exchange(last_id, id) < id);
    std::atomic<int> calls = 0;
    const auto call_until_closed = [&](void (Pool::*run)(const Call&)) {
      return error_from([&] {
        for (;; ++calls) {
          Batch batch(rig.shape, {0, 4});
          (*find_pool(id).*run)(batch.call());
          rig.model.check(batch);
        }
      });
    };
    auto captured = std::async(std::launch::async, call_until_closed, &Pool::run_captured);
    auto hosted = std::async(std::launch::async, call_until_closed, &Pool::run_hosted);
    poll_until(kTimeLimit, [&] { return calls > 4; });
    CHECK(close_pool(id) && pool.expired());
    CHECK(contains(captured.get(), "closed") && contains(hosted.get(), "closed"));
  }
}

}  // namespace
}  // namespace jmo::test
