// The routing log keeps calls in order, and counts those that it loses.
#include "tests/fixture.h"

namespace jmo::test {
namespace {

// Logs a captured call whose one weight is `mark`.
void log_marked(const Bare& bare, Batch& batch, int mark) {
  batch.weights[0] = mark, batch.routes[0] = Route::kResident;
  uint64_t number;
  log_call(RemoteThreads{}, bare.view, batch.call(), number);
}

TEST(the_log_holds_both_handlers_calls_in_order_without_padding) {
  Rig rig;
  Batch first(rig.shape, 3, 2, 1), second(rig.shape, {2, 5});
  first.ids = {7, -1, -1, kExperts, 0, 3}, first.weights = {1, 2, 3, 4, 5, 6}, second.weights = {7, 8};
  for (const Handler handler : kHandlers) {
    rig.call(handler, first);
    rig.call(handler == Handler::kHosted ? Handler::kCaptured : Handler::kHosted, second);
    const Usage usage = rig.pool->take_usage();
    CHECK(usage.call_layer == std::vector({1, 0}) && usage.call_tokens == std::vector({2, 1}));
    CHECK(usage.call == std::vector({0, 0, 0, 1, 1}) && usage.token == std::vector({0, 2, 2, 0, 0}));
    CHECK(usage.expert == std::vector({kExperts + 7, kExperts, kExperts + 3, 2, 5}));
    CHECK(usage.weight == std::vector<float>({1, 5, 6, 7, 8}));
    CHECK(rig.pool->take_usage().call.empty());
  }
}

TEST(an_overrun_log_keeps_the_newest_calls_and_counts_the_rest) {
  Bare bare;
  RoutingLog log(bare.view);
  Batch batch(bare.view.shape, 1, 1, 0);
  int logged = 0;
  uint64_t lost = 0;
  // The last is long enough for the 16-bit tags to wrap.
  for (const int excess : {0, 1, kLogEntries, 70'000}) {
    for (int i = 0; i < kLogEntries + excess; ++i) log_marked(bare, batch, logged++);
    const Usage usage = log.take();
    CHECK(usage.weight.size() == kLogEntries && log.lost() == (lost += excess), excess);
    for (int i = 0; i < kLogEntries; ++i) CHECK(usage.weight[i] == logged - kLogEntries + i);
  }
}

TEST(a_half_written_entry_is_left_for_the_next_reading) {
  Bare bare;
  RoutingLog log(bare.view);
  Batch batch(bare.view.shape, 1, 1, 0);
  log_marked(bare, batch, 5);
  uint64_t& choice = bare.view.board->log[0].choice[0];
  const uint64_t written = std::exchange(choice, 0);
  CHECK(log.take().weight.empty());
  choice = written;
  CHECK(log.take().weight == std::vector<float>{5} && log.lost() == 0);
}

TEST(a_log_that_is_read_while_it_is_written_accounts_for_every_call) {
  constexpr int kCalls = 10 * kLogEntries;
  Bare bare;
  RoutingLog log(bare.view);
  std::jthread writer([&] {
    Batch batch(bare.view.shape, 1, 1, 0);
    for (int mark = 0; mark < kCalls; ++mark) log_marked(bare, batch, mark);
  });
  int read = 0, last = -1;
  CHECK(poll_until(kTimeLimit, [&] {
    for (const float mark : log.take().weight) CHECK(std::exchange(last, mark) < mark), ++read;
    return last == kCalls - 1;
  }));
  CHECK(read + log.lost() == kCalls);
}

}  // namespace
}  // namespace jmo::test
