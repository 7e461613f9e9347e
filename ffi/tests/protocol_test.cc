// Lanes, edits and mailboxes, with the test in the place of the GPU.
#include "tests/fixture.h"

namespace jmo::test {
namespace {

// Workers that find their mail as they do behind a GPU.
struct Remote : Bare {
  explicit Remote(Seconds timeout = kTimeLimit) : Bare(timeout) { workers.watch_mailboxes(view); }
  ~Remote() { faults->hold_workers = false; }

  // For a batch of one choice.
  void check_reply(Batch& batch, const Ticket& ticket) {
    CHECK(await_reply(RemoteThreads{}, view, ticket));
    for (int i = 0; i < view.shape.hidden; ++i) {
      write_rounded(batch.dtype, batch.y.data(), i, batch.weights[0] * view.mail_y(ticket.lane)[i]);
    }
    leave_lane(view, ticket);
    model.check(batch);
  }

  const std::shared_ptr<Faults> faults = std::make_shared<Faults>();
  const std::shared_ptr<Backend> backend = make_faulty_backend(make_cpu_backend(), faults);
  Workers workers{backend->kernels(""), 2, true, view.timeout()};
};

TEST(an_edit_with_one_wrong_expectation_changes_nothing) {
  Bare bare;
  const std::vector<Place> before = bare.map;
  CHECK(bare.apply({{0, before[0], 64}, {1, before[2], 128}}).refused);
  CHECK(bare.map == before);
  CHECK(!bare.apply({{0, before[0], 64}, {1, before[1], 128}}).refused);
  CHECK(bare.map[0] == 64 && bare.map[1] == 128);
}

TEST(a_receipt_names_the_calls_that_are_in_their_lanes) {
  Bare bare;
  const Ticket gone = enter_lane(RemoteThreads{}, bare.view), inside = enter_lane(RemoteThreads{}, bare.view);
  leave_lane(bare.view, gone);
  const Receipt receipt = bare.apply({});
  for (int lane = 0; lane < kLanes; ++lane) CHECK(receipt.turn[lane] % 2 == (lane == inside.lane), lane);
  CHECK(receipt.turn[inside.lane] == inside.number);
}

TEST(a_call_reads_the_map_again_if_an_edit_lands_in_the_middle) {
  Bare bare;
  // Applies the edit between the reads of two choices.
  struct Interrupted : RemoteThreads {
    Bare* bare;
    void each(int n, const std::function<void(int)>& body) const {
      for (int i = 0; i < n; ++i) {
        if (i == 1 && bare->map[0] != 64) bare->apply({{0, bare->map[0], 64}, {1, bare->map[1], 128}});
        body(i);
      }
    }
  };
  Planning planning{};
  planning.id[1] = 1;
  read_map(Interrupted{{}, &bare}, bare.view, 2, planning);
  CHECK(planning.place[0] == 64 && planning.place[1] == 128);
}

TEST(a_call_that_finds_no_lane_fails_within_the_limit) {
  Bare bare(kAWhile);
  for (int lane = 0; lane < kLanes; ++lane) CHECK(enter_lane(RemoteThreads{}, bare.view).lane == lane);
  CHECK(enter_lane(RemoteThreads{}, bare.view).status == kLanesStalled && bare.view.board->status == kLanesStalled);
}

TEST(mailboxes_answer_overlapping_calls_and_further_lanes_upload) {
  Remote remote;
  for (int round = 0; round < 20; ++round) {
    std::vector<Batch> batches;
    std::vector<Ticket> tickets;
    for (int lane = 0; lane <= kMailboxes; ++lane) {
      tickets.push_back(remote.plan(batches.emplace_back(remote.view.shape, 1, 1, 10 * round + lane)));
      CHECK(batches[lane].routes[0] == (lane < kMailboxes ? Route::kCpu : Route::kUpload));
    }
    leave_lane(remote.view, tickets[kMailboxes]);
    for (int lane = kMailboxes - 1; lane >= 0; --lane) remote.check_reply(batches[lane], tickets[lane]);
  }
}

TEST(mailbox_tickets_wrap_around) {
  Remote remote;
  remote.control.turn[0] = UINT32_MAX - 5;
  for (int seed = 0; seed < 6; ++seed) {
    Batch batch(remote.view.shape, 1, 1, seed);
    remote.check_reply(batch, remote.plan(batch));
  }
  CHECK(remote.control.turn[0] == 6);
}

TEST(a_reply_to_an_earlier_ticket_is_not_taken_and_a_late_one_finds_no_call) {
  Remote remote;
  Batch first(remote.view.shape, 1, 1, 0), second(remote.view.shape, 1, 1, 1);
  remote.check_reply(first, remote.plan(first));
  remote.faults->hold_workers = true;
  const Ticket ticket = remote.plan(second);
  View impatient = remote.view;
  impatient.timeout_ns = kAWhile.count() * 1e9;
  CHECK(!await_reply(RemoteThreads{}, impatient, ticket));
  leave_lane(remote.view, ticket);
  remote.faults->hold_workers = false;
  CHECK(remote.plan(first).status == kWorkersStalled);
  CHECK(atomic::load(remote.view.board->request[ticket.lane]) == ticket.number);
}

TEST(a_worker_that_throws_fails_the_call_that_waits_for_it) {
  Remote remote;
  remote.faults->workers_throw = true;
  Batch batch(remote.view.shape, 1, 1, 0);
  CHECK(!await_reply(RemoteThreads{}, remote.view, remote.plan(batch)));
  CHECK(remote.control.status == kWorkerThrew && remote.workers.failure() == "injected");
}

}  // namespace
}  // namespace jmo::test
