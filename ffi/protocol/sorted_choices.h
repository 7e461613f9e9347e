// The steps of a hosted call that need its ids. The device takes them, so the host need not know the ids to queue a
// layer's experts. See apply_edit for what a ThreadGroup is.
#pragma once

#include <span>

#include "protocol/protocol.h"

namespace jmo {

// A call's choices, grouped by expert. On a GPU the groups, and the choices in each, come in any order: no bit depends
// on it.
struct SortedChoices {
  uint32_t* order;
  uint32_t *counts, *ends;  // of each id's entries in `order`
  uint32_t* tally;          // one word, for the step under way
};

// Where a call writes its routing for the host to read later.
struct RoutingCopy {
  uint64_t* captured_calls = nullptr;  // that were logged before it
  int32_t* ids = nullptr;
  float* weights = nullptr;
};

// An expert of a call's layer, and its record on the device.
struct Located {
  int id;
  const char* record;
};

// It is passed as a kernel's argument, since a copy to the device would queue behind the uploads.
struct ExpertList {
  static constexpr int kMost = 256;
  int count;
  bool continues;  // an earlier list
  int id[kMost];
  const char* record[kMost];
};

template <class Body>
void in_lists(std::span<const Located> experts, Body body) {
  for (size_t next = 0; next < experts.size();) {
    ExpertList list{.continues = next > 0};
    for (; list.count < ExpertList::kMost && next < experts.size(); ++list.count, ++next)
      list.id[list.count] = experts[next].id, list.record[list.count] = experts[next].record;
    body(list);
  }
}

JMO_SHARED void copy_choice(const View& view, const Call& call, const RoutingCopy& to, int choice) {
  if (choice == 0) *to.captured_calls = atomic::peek(view.control->logged);
  to.ids[choice] = call.ids[choice], to.weights[choice] = call.weights[choice];
}

// Every choice of one of the layer's `experts` gets Route::kResident, until the host says otherwise.
template <class ThreadGroup>
JMO_SHARED void sort_by_expert(ThreadGroup group, const Call& call, int experts, const SortedChoices& sorted) {
  group.each(experts + 1, [&](int id) { (id < experts ? sorted.counts[id] : *sorted.tally) = 0; });
  group.each(call.choices(), [&](int c) {
    const unsigned id = call.ids[c];
    if (id < unsigned(experts)) atomic::add(sorted.counts[id], 1u);
    call.routes[c] = id < unsigned(experts) ? Route::kResident : Route::kNone;
  });
  group.each(experts, [&](int id) { sorted.ends[id] = atomic::add(*sorted.tally, atomic::peek(sorted.counts[id])); });
  group.each(call.choices(), [&](int c) {
    if (const unsigned id = call.ids[c]; id < unsigned(experts)) sorted.order[atomic::add(sorted.ends[id], 1u)] = c;
  });
}

// Writes tasks of at most `most_choices` for the listed experts, and then empty ones up to `capacity`. The tally ends
// as the number of those with work.
template <class ThreadGroup>
JMO_SHARED void make_tasks(ThreadGroup group, const SortedChoices& sorted, const Kind& kind, const ExpertList& list,
                           uint32_t most_choices, Task* tasks, int capacity) {
  if (!list.continues) group.each(1, [&](int) { *sorted.tally = 0; });
  group.each(list.count, [&](int i) {
    const uint32_t count = sorted.counts[list.id[i]], end = sorted.ends[list.id[i]];
    if (!count) return;
    Task task{{}, end - count};
    task.point_at(kind, list.record[i]);
    for (Task* to = tasks + atomic::add(*sorted.tally, 1 + (count - 1) / most_choices); task.first < end;
         task.first += task.count) {
      task.count = end - task.first < most_choices ? end - task.first : most_choices;
      *to++ = task;
    }
  });
  const int made = atomic::peek(*sorted.tally);
  group.each(capacity - made, [&](int i) { tasks[made + i] = Task{}; });
}

template <class ThreadGroup>
JMO_SHARED void set_routes(ThreadGroup group, const SortedChoices& sorted, int id, Route route, Route* routes) {
  group.each(sorted.counts[id], [&](int i) { routes[sorted.order[sorted.ends[id] - 1 - i]] = route; });
}

}  // namespace jmo
