// The steps of a captured call around its arithmetic: plan, log, await the workers, leave. None runs host code on a
// GPU, so all of them replay inside a CUDA graph. See apply_edit for what a ThreadGroup is, and docs/architecture.md
// for lanes, tickets and mailboxes.
#pragma once

#include <cstdint>

#include "protocol/protocol.h"

namespace jmo {

// A call's hold on a lane, and a summary of its misses.
struct Ticket {
  int lane;
  uint32_t number;
  uint32_t status;  // unless healthy, the call holds no lane and returns NaN
  uint32_t cpu_experts, uploads;
  bool has_mailbox, reads_disk;
  uint64_t posted_ns;
};

// Lives in the call's scratch.
struct Plan {
  Task task[kMaxChoices];       // for the device; an expert's task is at its first choice, and the rest are empty
  uint32_t order[kMaxChoices];  // the choices, sorted by expert
  // For a task whose slot is lent and still empty, the bytes from there to the record in host memory. Otherwise zero.
  ptrdiff_t upload_distance[kMaxChoices];
  Ticket ticket;
  uint32_t finishers;                  // blocks of the last kernel that have read the mailbox
  uint32_t pieces_taken, pieces_done;  // see take_over
};

// What the group shares while it plans.
struct Planning {
  static constexpr int kMostMapped = 1024;

  Ticket ticket;
  int layer;
  Kind kind;
  uint32_t version;
  bool torn;
  Costs costs;
  int id[kMaxChoices];      // -1 for none
  int leader[kMaxChoices];  // the first choice with the same id
  Place place[kMaxChoices];
  bool unpinned[kMaxChoices];   // only if the store is partly pinned; those on disk are among them
  Place of_layer[kMostMapped];  // The places of a layer this small are all read, before the ids are known.
  uint32_t first[kMaxChoices], count[kMaxChoices];
  int upload_rank[kMaxChoices];  // negative unless the choice leads an upload
  uint64_t first_offer;
  int offers;
};

JMO_SHARED void fail_pool(const View& view, Status status) {
  // The first cause stands, whichever side found it.
  if (atomic::load(view.control->status) > kClosed) return;
  if (const uint32_t on_host = atomic::peek(view.board->status); on_host > kClosed) status = Status(on_host);
  atomic::store<uint32_t>(view.control->status, status);
  atomic::store<uint32_t>(view.board->status, status);
  atomic::fence_for_host();  // Pairs with Swapper::retire: whoever sees this call leave also sees that it failed.
}

// The two stores have no fence between them, which would cost every call a trip across PCIe. Were the next call's
// ticket ever to land first, `left` would go backwards: that delays the reuse of a slot, and never hastens it.
JMO_SHARED void leave_lane(const View& view, const Ticket& ticket) {
  atomic::store(view.board->left[ticket.lane], ticket.number);
  atomic::store(view.control->turn[ticket.lane], ticket.number + 1);
}

enum class Answer { kCame, kLate, kFailed };

struct Reply {
  Answer answer;
  uint32_t busy_ns;  // of the workers, if it came
};

JMO_SHARED Reply look_for_reply(const View& view, int lane, uint32_t ticket) {
  // Pairs with the store in Workers::open_next_phase.
  const uint64_t reply = atomic::load_from_host(view.board->mailbox[lane].reply);
  if (uint32_t(reply) == ticket) return {Answer::kCame, uint32_t(reply >> 32)};
  if (uint32_t(reply) == ticket + 1) return fail_pool(view, kWorkerThrew), Reply{Answer::kFailed};
  return {Answer::kLate};
}

// Whether the host has failed the pool. If so, this copies the status to the device, which is all that later calls look
// at.
JMO_SHARED bool has_failed_on_host(const View& view) {
  const Status status = Status(atomic::peek(view.board->status));
  if (status > kClosed) fail_pool(view, status);
  return status > kClosed;
}

// After a takeover a mailbox stays closed, since the late workers may still write to it. This reopens it if they have
// answered the `overdue` ticket.
JMO_SHARED bool reopen_mailbox(const View& view, int lane, uint32_t overdue) {
  if (has_failed_on_host(view) || look_for_reply(view, lane, overdue).answer != Answer::kCame) return false;
  atomic::store(view.control->overdue[lane], 0u);
  return true;
}

template <class ThreadGroup>
JMO_SHARED Ticket enter_lane(ThreadGroup group, const View& view) {
  Control& control = *view.control;
  const uint64_t start = group.now();
  for (int lane = 0;;) {
    const uint32_t turn = atomic::set_bits(control.turn[lane], 1u);
    if (turn % 2 == 0) {
      atomic::fence();  // Pairs with the last fence in apply_edit.
      const uint32_t overdue = view.patience_ns && lane < kMailboxes ? atomic::peek(control.overdue[lane]) : 0;
      Ticket ticket{.lane = lane, .number = turn + 1, .status = atomic::load(control.status)};
      if (ticket.status != kHealthy) {
        atomic::store(control.turn[lane], turn + 2);
      } else {
        ticket.has_mailbox = lane < kMailboxes && (!overdue || reopen_mailbox(view, lane, overdue));
      }
      return ticket;
    }
    if (const uint32_t status = atomic::load(control.status)) return {.status = status};
    const uint64_t waited = group.now() - start;
    if (waited > view.timeout_ns || (view.patience_ns && waited > 4 * view.patience_ns)) fail_pool(view, kLanesStalled);
    if (++lane == (view.partly_pinned ? kMailboxes : kLanes)) lane = 0;  // An unpinned record needs a mailbox.
  }
}

// How many of a call's missed experts go to the CPU workers. Under kAuto, the split that finishes soonest, if the
// routes' latencies are taken as equal.
JMO_SHARED int cpu_share(const View& view, const Planning& p, int missed) {
  if (!p.ticket.has_mailbox || view.misses == Misses::kUpload || view.misses == Misses::kCallback) return 0;
  if (view.misses == Misses::kCpu) return missed;
  const uint64_t cpu = p.costs.cpu, pcie = p.costs.pcie;
  const int share = int(float(missed) * float(pcie) / float(cpu + pcie));
  return share < missed && (share + 1) * cpu <= (missed - share) * pcie ? share + 1 : share;
}

// Reads `count` places as one edit left them: the choices', or with `all` the whole layer's.
template <class ThreadGroup>
JMO_SHARED void read_map(ThreadGroup group, const View& view, int count, Planning& p, bool all = false) {
  do {
    group.each(count, [&](int i) {
      const int id = all ? i : p.id[i];
      (all ? p.of_layer : p.place)[i] = id < 0 ? 0 : atomic::load(view.map[p.layer * view.shape.experts + id]);
    });
    group.each(1, [&](int) {
      const uint32_t before = p.version;
      p.version = atomic::load(view.control->version);
      p.torn = before % 2 || before != p.version;
    });
  } while (p.torn);
}

template <class ThreadGroup>
JMO_SHARED void sort_choices(ThreadGroup group, int choices, Planning& p, Plan& plan) {
  group.each(choices, [&](int c) {
    int lower = 0, earlier = 0, same = 0, leader = c;
    for (int other = choices - 1; other >= 0; --other) {
      lower += p.id[other] < p.id[c];
      if (p.id[other] == p.id[c]) same += 1, earlier += other < c, leader = other;
    }
    p.leader[c] = leader, p.first[c] = lower, p.count[c] = same;
    plan.order[lower + earlier] = c;
  });
}

// The CPU takes the missed experts of the lowest ranks. This gives those ranks to the experts that the device cannot
// read, and raises `to_cpu` to include them all. `rank` becomes that of choice `c`.
JMO_SHARED void put_unpinned_first(const Planning& p, int choices, int c, int& rank, int& to_cpu) {
  int unpinned = 0;
  rank = 0;
  for (int other = 0; other < choices; ++other) {
    if (is_resident(p.place[other]) || p.leader[other] != other) continue;
    unpinned += p.unpinned[other];
    rank += p.unpinned[other] == p.unpinned[c] ? other > p.leader[c] : p.unpinned[other];
  }
  if (unpinned > to_cpu) to_cpu = unpinned;
}

template <class ThreadGroup>
JMO_SHARED void assign_routes(ThreadGroup group, const View& view, const Call& call, Planning& p, Plan& plan) {
  if (view.partly_pinned) {
    group.each(call.choices(), [&](int c) { p.unpinned[c] = view.is_for_workers(p.place[c]); });
  }
  group.each(call.choices(), [&](int c) {
    // The CPU takes the router's last choices. Its first are the likelier to come again, and an upload can be kept.
    int missed = 0, rank = 0, misses = 0, chosen = 0;
    for (int other = 0; other < call.choices(); ++other) {
      const bool miss = !is_resident(p.place[other]), leads = miss && p.leader[other] == other;
      missed += leads, rank += leads && other > p.leader[c], misses += miss, chosen += p.id[other] >= 0;
    }
    int to_cpu = missed ? cpu_share(view, p, missed) : 0;
    if (view.partly_pinned) put_unpinned_first(p, call.choices(), c, rank, to_cpu);
    const Route route = p.id[c] < 0                        ? Route::kNone
                        : is_resident(p.place[c])          ? Route::kResident
                        : view.misses == Misses::kCallback ? Route::kCallback
                        : rank < to_cpu                    ? Route::kCpu
                                                           : Route::kUpload;
    call.routes[c] = route;
    Task task{{}, p.first[c], p.leader[c] == c ? p.count[c] : 0};
    if (p.place[c] != kOnDisk) {
      task.point_at(p.kind, route == Route::kUpload ? view.record_for_device(p.place[c]) : address(p.place[c]));
    } else if (route == Route::kCpu && task.count) {
      view.board->mailbox[p.ticket.lane].expert[rank] = p.layer * view.shape.experts + p.id[c];
    }
    if (route == Route::kCpu && task.count) view.board->mailbox[p.ticket.lane].task[rank] = task;
    if (route != Route::kResident && route != Route::kUpload) task.count = 0;
    plan.task[c] = task, plan.upload_distance[c] = 0;
    p.upload_rank[c] = route == Route::kUpload && task.count ? rank - to_cpu : -1;
    if (c != 0) return;
    Counters& counters = view.control->counters;
    atomic::add(counters.hits, uint64_t(chosen - misses));
    if (!missed) return;
    for (int other = 0; view.partly_pinned && other < call.choices(); ++other)
      p.ticket.reads_disk |= p.place[other] == kOnDisk;
    p.ticket.cpu_experts = to_cpu;
    p.ticket.uploads = view.misses == Misses::kCallback ? 0 : missed - to_cpu;
    atomic::add(counters.misses, uint64_t(misses));
    atomic::add(counters.cpu_experts, uint64_t(missed - p.ticket.uploads));
    atomic::add(counters.uploads, uint64_t(p.ticket.uploads));
  });
}

template <class ThreadGroup>
JMO_SHARED void post_to_mailbox(ThreadGroup group, const View& view, const Call& call, const Ticket& ticket,
                                const Plan& plan) {
  Mailbox& mailbox = view.board->mailbox[ticket.lane];
  float* x = view.mail_x(ticket.lane);
  const int hidden = view.shape.hidden, padded = view.shape.padded_hidden();
  group.each(call.tokens * padded / 8, [&](int i) {
    struct alignas(16) Fragment {
      float value[8];
    } fragment;
    for (int j = 0; j < 8; ++j) fragment.value[j] = call.padded_x(hidden, padded, 8 * i + j);
    reinterpret_cast<Fragment*>(x)[i] = fragment;
  });
  group.each(call.choices(), [&](int c) { mailbox.order[c] = plan.order[c]; });
  group.each(1, [&](int) {
    mailbox.tasks = ticket.cpu_experts, mailbox.top_k = call.top_k, mailbox.choices = call.choices();
    // Covers the whole group's writes, which each() ordered before it. Pairs with the load in Workers::collect_mail.
    atomic::fence_for_host();
    atomic::store(view.board->request[ticket.lane], ticket.number);
  });
}

// Gives each upload an empty slot that the Lender has on offer, while there are any. The other uploads are computed
// straight from host memory, and leave no copy on the device.
template <class ThreadGroup>
JMO_SHARED void claim_slots(ThreadGroup group, const View& view, int choices, Planning& p, Plan& plan) {
  const int size_class = view.slot_sizes.class_of(p.kind);
  Offers& offers = view.board->offers[size_class];
  group.each(1, [&](int) {
    uint64_t& claimed = view.control->claimed[size_class];
    const uint64_t offered = atomic::load_from_host(offers.count);  // Pairs with Lender::restock.
    do {
      p.first_offer = atomic::load(claimed);
      const int64_t open = offered - p.first_offer;
      p.offers = open < int64_t(p.ticket.uploads) ? open : p.ticket.uploads;
    } while (p.offers > 0 && !atomic::replace(claimed, p.first_offer, p.first_offer + p.offers));
  });
  group.each(choices, [&](int c) {
    if (p.upload_rank[c] < 0 || p.upload_rank[c] >= p.offers) return;
    Offer& offer = offers.ring[(p.first_offer + p.upload_rank[c]) % kOffers];
    const char* slot = address(atomic::load_from_host(offer.slot));
    const uint32_t expert = p.layer * view.shape.experts + p.id[c];
    atomic::store(offer.claim, uint64_t(p.ticket.number) << 32 | (expert * kLanes + p.ticket.lane));
    plan.task[c].point_at(p.kind, slot);
    plan.upload_distance[c] = view.record_for_device(p.place[c]) - slot;
  });
}

// Enters a lane, reads the map once, gives each choice a route, and hands the CPU's share to the workers. The call's
// operands, but for its layer, are read only after `await_ids`, which returns where its ids are.
template <class ThreadGroup, class Await>
JMO_SHARED void plan_call(ThreadGroup group, const View& view, const Call& call, Planning& p, Plan& plan,
                          Await await_ids) {
  group.each(call.choices(), [&](int c) {
    if (c == call.choices() - 1) {
      const Costs& costs = view.control->costs;
      p.costs = {atomic::peek(costs.cpu), atomic::peek(costs.pcie)};
      if (const unsigned layer = *call.layer; layer < unsigned(view.layers)) p.kind = view.kinds[layer];
    }
    if (c == 0) {
      const int layer = *call.layer;
      p.ticket = enter_lane(group, view);
      p.version = atomic::load(view.control->version);
      p.layer = layer;
      if (p.ticket.status == kHealthy && (layer < 0 || layer >= view.layers)) {
        fail_pool(view, kNoSuchLayer);
        leave_lane(view, p.ticket);
        p.ticket.status = kNoSuchLayer;
      }
    }
  });
  const bool mapped = p.ticket.status == kHealthy && view.shape.experts <= Planning::kMostMapped;
  if (mapped) read_map(group, view, view.shape.experts, p, true);
  const int32_t* const ids = await_ids();
  group.each(call.choices(), [&](int c) {
    const int id = ids[c];
    p.id[c] = p.ticket.status == kHealthy && id >= 0 && id < p.kind.experts ? id : -1;
    if (mapped) p.place[c] = p.id[c] < 0 ? 0 : p.of_layer[id];
  });
  if (p.ticket.status == kHealthy) {
    if (!mapped) read_map(group, view, call.choices(), p);
    sort_choices(group, call.choices(), p, plan);
    assign_routes(group, view, call, p, plan);
    if (p.ticket.cpu_experts) post_to_mailbox(group, view, call, p.ticket, plan);
    if (p.ticket.uploads) claim_slots(group, view, call.choices(), p, plan);
  } else {
    group.each(call.choices(),
               [&](int c) { plan.task[c].count = 0, plan.upload_distance[c] = 0, call.routes[c] = Route::kNone; });
  }
  group.each(1, [&](int) {
    plan.ticket = p.ticket, plan.finishers = plan.pieces_taken = plan.pieces_done = 0;
    plan.ticket.posted_ns = group.now();
  });
}

// `number` is a word that the whole group sees.
template <class ThreadGroup>
JMO_SHARED void log_call(ThreadGroup group, const View& view, const Call& call, uint64_t& number) {
  group.each(1, [&](int) { number = atomic::add(view.control->logged, uint64_t{1}); });
  group.each(call.choices(), [&](int c) {
    LogEntry& entry = view.board->log[number % kLogEntries];
    const uint64_t tag = number + 1, id = call.routes[c] == Route::kNone ? 0xffff : call.ids[c];
    atomic::store(entry.choice[c], tag << 48 | id << 32 | to_bits(call.weights[c]));
    if (c == 0) atomic::store(entry.header, tag << 32 | uint64_t(*call.layer) << 16 | call.tokens << 9 | call.top_k);
  });
}

// Polls `look()` until the reply comes or the pool fails. A `patience_ns` other than zero also ends the wait that long
// after `start_ns`, with Answer::kLate. There is no other time limit here: the Overseer fails the pool if the workers
// stall.
template <class ThreadGroup, class Look>
JMO_SHARED Reply await_host(ThreadGroup group, const View& view, uint64_t start_ns, uint64_t patience_ns, Look look) {
  constexpr uint64_t kCheckNs = 1'000'000;
  for (uint64_t checked = start_ns;; group.pause()) {
    const Reply reply = look();
    if (reply.answer != Answer::kLate) return reply;
    const uint64_t now = group.now();
    if (now - checked < kCheckNs) continue;
    checked = now;
    if (has_failed_on_host(view)) return {Answer::kFailed};
    if (patience_ns && now - start_ns > patience_ns) return reply;
  }
}

template <class ThreadGroup>
JMO_SHARED Reply await_reply(ThreadGroup group, const View& view, const Ticket& ticket, uint64_t patience_ns = 0) {
  return await_host(group, view, ticket.posted_ns, patience_ns,
                    [&] { return look_for_reply(view, ticket.lane, ticket.number); });
}

JMO_SHARED void close_gate_if_late(const View& view, Reply reply) {
  if (reply.answer != Answer::kLate) return;
  atomic::store(*view.gate.on_device, 1u);
  atomic::fence_for_host();  // Pairs with the stream's own look at the gate.
}

// The fixed time that a route adds to a call, however many experts take it. Measured with an H200.
constexpr Costs kLatencies{.cpu = 22'000, .pcie = 15'000};

// Updates a route's cost for one expert, which is a moving average. A sample is capped, so that one stall does not make
// the route look too slow to use. A route that went unused gets slowly cheaper, so that it is tried again.
JMO_SHARED void learn_cost(uint32_t& cost, uint64_t elapsed_ns, uint32_t experts, float latency_ns = 0) {
  const float old = float(atomic::peek(cost)), work = fmaxf(float(elapsed_ns) - latency_ns, float(elapsed_ns) / 4);
  const float next = experts ? old + (fminf(work / experts, 3 * old) - old) / 8 : old * (1 - 1.f / 1024);
  atomic::store(cost, uint32_t(fminf(fmaxf(next, 1e3f), 1e9f)));
}

}  // namespace jmo
