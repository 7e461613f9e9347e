// The memory through which captured calls, CPU workers and the manager meet, and the rules for changing the map.
// It is written once: on a GPU these functions run inside kernels, on the CPU backend in the calling thread.
#pragma once

#include <cstdint>

#include "base/error.h"
#include "base/portable.h"
#include "formats/record.h"
#include "protocol/call.h"

namespace jmo {

constexpr int kLanes = 64;                  // captured calls that can run at once
constexpr int kMailboxes = 4;               // the first lanes have one each; calls in the others upload their misses
constexpr int kHostedMailbox = kMailboxes;  // one more, which only carries the reply to a hosted call
constexpr int kMaxChoices = 256;            // in a captured call
constexpr int kMaxChanges = 128;            // in one edit of the map
constexpr int kOffers = 64;                 // slots of one size on loan to captured calls
constexpr int kSizeClasses = 8;             // sizes of slot
constexpr int kLogEntries = 4096;

// Where an expert lives: the address of its record, with the lowest bit set if that is not a slot.
using Place = uint64_t;
constexpr Place kOnDisk = 1;
JMO_SHARED Place in_slot(const char* slot) { return reinterpret_cast<Place>(slot); }
JMO_SHARED Place in_store(const char* record) { return reinterpret_cast<Place>(record) | 1; }
JMO_SHARED bool is_resident(Place place) { return !(place & 1); }
JMO_SHARED char* address(Place place) { return reinterpret_cast<char*>(place & ~Place{1}); }

// A layer's experts take the smallest slots that hold their records. The index of that size is their size class.
struct SlotSizes {
  size_t bytes[kSizeClasses];  // rising, and then zeros

  JMO_SHARED int class_of(const Kind& kind) const {
    int size_class = 0;
    while (size_class + 1 < kSizeClasses && bytes[size_class] < kind.record_bytes()) ++size_class;
    return size_class;
  }
};

enum Status : uint32_t {
  kHealthy,
  kClosed,
  kFailed,
  kWorkersStalled,
  kWorkerThrew,
  kLanesStalled,
  kNoSuchLayer,
  kReadStalled
};

struct Counters {
  uint64_t hits, misses;          // choices
  uint64_t cpu_experts, uploads;  // experts, counted once per call
  uint64_t cpu_wait_ns;
};

// Nanoseconds that one more missed expert adds on each route, as recent calls measured them.
struct Costs {
  uint32_t cpu, pcie;
};

// In the device's memory and, like the map, never freed: a graph that is replayed after close() finds the status here,
// and then reads no record and writes to no host memory.
struct Control {
  uint32_t status;
  uint32_t version;       // of the map; odd while an edit is being applied
  uint32_t turn[kLanes];  // odd while a call is in the lane, and then that call's ticket
  uint64_t logged;        // calls that have taken an entry of the routing log
  Counters counters;
  Costs costs;
  uint32_t overdue[kMailboxes];    // zero, or the ticket of a call that left without its reply; see take_over
  uint64_t claimed[kSizeClasses];  // offers that calls have taken, or that were recalled
};

// The answer to an edit.
struct Receipt {
  uint32_t refused;                // an expert was not in the expected place, so nothing was changed
  uint32_t turn[kLanes];           // just after the edit: only calls with these tickets can have read the old map
  uint64_t claimed[kSizeClasses];  // just before a recall
};

struct Mailbox {
  // How long the workers took in nanoseconds (32 bits), and the request's ticket, plus one if they failed (32).
  alignas(128) uint64_t reply;
  alignas(128) uint32_t tasks, top_k, choices;
  Task task[kMaxChoices];
  uint32_t order[kMaxChoices];
  int32_t expert[kMaxChoices];  // only for a task that points at no record: the expert to read from disk
};

// Every word carries a tag from the call's number, so that neither side needs a fence to tell a whole entry.
struct LogEntry {
  uint64_t header;               // number + 1 (32 bits), layer (16), tokens (7), top_k (9)
  uint64_t choice[kMaxChoices];  // number + 1 (16 bits), id (16; all ones for none), weight (32)
};

// An empty slot that a call may upload through; see Lender.
struct Offer {
  Place slot;
  uint64_t claim;  // zero, or the call's ticket (32 bits) and expert * kLanes + its lane (32)
};

struct Offers {
  alignas(128) uint64_t count;  // of all that were ever made
  Offer ring[kOffers];
};

// All that the host and captured calls exchange. It is in pinned host memory, which the device can reach.
struct Board {
  alignas(128) uint32_t request[kMailboxes];  // the ticket of the last request posted
  alignas(128) uint32_t status;               // the host's view of Control::status
  uint32_t left[kLanes];                      // the ticket of the last call that left each lane
  alignas(128) Receipt receipt;
  Offers offers[kSizeClasses];
  Mailbox mailbox[kMailboxes + 1];
  LogEntry log[kLogEntries];
};

// Whether the workers have finished with the last request in a lane's mailbox.
inline bool is_answered(const Board& board, int lane) {
  const uint32_t request = atomic::load(board.request[lane]);
  return uint32_t(atomic::load(board.mailbox[lane].reply)) - request <= 1;
}

// A chunk of the store. Under WSL2 the device sees it at another address, and some may be refused pinning.
struct Mapping {
  const char* start;
  ptrdiff_t shift;  // from the host's addresses to the device's
  bool pinned;
};

// Lets a stream wait for the workers with no kernel running, which a watchdog would end. It is a word in pinned memory
// that is never freed. A kernel that may wait no longer sets it, the stream then waits for it to be zero, and the
// Overseer clears it.
struct Gate {
  uint32_t *on_host = nullptr, *on_device = nullptr;
};

// All that a captured call knows of its pool. It is baked into graphs, so it never changes once the pool has started.
struct View {
  Shape shape;
  int layers;
  Misses misses;
  uint64_t timeout_ns;
  Control* control;
  Place* map;         // [layers, experts], in the device's memory; null if every call is hosted
  const Kind* kinds;  // [layers], beside the map
  CellSizes cells;
  Board* board;
  float* mail;  // next to the board: for each mailbox, its x and then its y
  ptrdiff_t board_shift = 0;
  // The store's, by rising start, in the device's memory. There are none if all are pinned with no shift.
  const Mapping* mappings = nullptr;
  int mapping_count = 0;
  bool partly_pinned = false;  // Only the workers can reach some experts: those on disk, or not pinned.
  // These two are only for a device with a watchdog: how long a kernel may wait for the host, and its way out.
  uint64_t patience_ns = 0;
  Gate gate{};
  SlotSizes slot_sizes{};

  // The same view with the device's addresses for the board and the mail. Backends run the protocol on this, and the
  // host on the original.
  View for_device() const {
    View view = *this;
    view.board = in_board_for_device(board);
    view.mail = in_board_for_device(mail);
    return view;
  }
  template <class T>
  T* in_board_for_device(T* host) const {
    return host ? reinterpret_cast<T*>(reinterpret_cast<char*>(host) + board_shift) : nullptr;
  }

  JMO_SHARED const Mapping& mapping_of(Place place) const {
    int low = 0;
    for (int high = mapping_count; high - low > 1;) {
      const int middle = (low + high) / 2;
      (mappings[middle].start <= address(place) ? low : high) = middle;
    }
    return mappings[low];
  }
  JMO_SHARED bool is_for_workers(Place place) const {
    return place == kOnDisk || (!is_resident(place) && mapping_count && !mapping_of(place).pinned);
  }
  // Where the device reads a record. Places hold the host's address, which the workers and the copies use.
  JMO_SHARED const char* record_for_device(Place place) const {
    return is_resident(place) || !mapping_count ? address(place) : address(place) + mapping_of(place).shift;
  }

  // Whether a captured call that runs out of patience computes the workers' share. Otherwise it waits at the gate.
  JMO_SHARED bool takes_over() const { return patience_ns && !partly_pinned; }

  Seconds timeout() const { return Seconds(timeout_ns * 1e-9); }

  static constexpr int kMailRows = kExactTokens + kMaxChoices;
  JMO_SHARED float* mail_x(int lane) const { return mail + size_t(lane) * kMailRows * shape.padded_hidden(); }
  JMO_SHARED float* mail_y(int lane) const { return mail_x(lane) + kExactTokens * shape.padded_hidden(); }
};

struct Change {
  uint64_t expert;
  Place expected, next;
};

// One update of the device's side: changes of the map, of which a call sees all or none; a new status; or a recall of
// the offers that no call has taken.
struct Edit {
  uint32_t status = kHealthy;
  bool recalls = false;
  int count = 0;
  Change change[kMaxChanges];
};

// `group.each(n, f)` runs f(0) to f(n - 1), in parallel on a GPU, and returns when all are done.
// `group.now()` is a clock in nanoseconds. `refused` is a word that the whole group sees.
template <class ThreadGroup>
JMO_SHARED void apply_edit(ThreadGroup group, const View& view, const Edit& edit, Receipt* receipt, uint32_t& refused) {
  Control& control = *view.control;
  group.each(1, [&](int) {
    refused = 0;
    if (edit.status != kHealthy && atomic::load(control.status) <= kClosed) atomic::store(control.status, edit.status);
  });
  group.each(edit.count, [&](int i) {
    if (atomic::load(view.map[edit.change[i].expert]) != edit.change[i].expected) refused = 1;
  });
  if (edit.count && !refused) {
    // A sequence lock, which pairs with read_map.
    group.each(1, [&](int) { atomic::add(control.version, 1u), atomic::fence(); });
    group.each(edit.count,
               [&](int i) { atomic::store(view.map[edit.change[i].expert], edit.change[i].next), atomic::fence(); });
    group.each(1, [&](int) { atomic::add(control.version, 1u); });
  }
  if (!receipt) return;
  group.each(edit.recalls ? kSizeClasses : 0, [&](int size_class) {
    // Races with claim_slots for the same word, so each offer goes either to a call or back to the host.
    const uint64_t offered = atomic::load_from_host(view.board->offers[size_class].count);
    uint64_t claimed;
    do {
      claimed = atomic::load(control.claimed[size_class]);
    } while (!atomic::replace(control.claimed[size_class], claimed, offered));
    receipt->claimed[size_class] = claimed;
  });
  group.each(kLanes, [&](int lane) {
    // Pairs with the fence in enter_lane: either the call is seen here, or it sees this edit.
    atomic::fence();
    receipt->turn[lane] = atomic::load(control.turn[lane]);
    if (lane == 0) receipt->refused = refused;
  });
}

}  // namespace jmo
