// Takes swaps through their life: queued, loading, published, retiring. Only it hands out slots.
//
// A swap loads the incoming expert into a free slot while the outgoing one still serves, publishes both changes in one
// edit, and frees the old slot (and the old host record, if any) when every call that could have read it has left.
#pragma once

#include <deque>
#include <list>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "pool/ledger.h"
#include "pool/lender.h"
#include "store/store.h"

namespace jmo {

struct Move {
  int incoming, outgoing;  // an incoming of -1 only gives up a slot
};

struct Outcome {
  Move move;
  std::string failure;  // empty if the move was published
};

// Not thread-safe. No method blocks.
class Swapper {
 public:
  Swapper(Backend& backend, const View& view, Ledger& ledger, Store& store)
      : backend_(backend), view_(view), ledger_(ledger), store_(store), lender_(*view.board) {}

  void add_slot(char* slot) { free_.push_back(slot); }
  char* take_slot();
  // Of `slots` free ones, lends `lent` to captured calls. The rest bound the swaps that are loading or retiring.
  void reserve(int slots, int lent);

  void queue(Move move);
  // Moves every swap on as far as it can go now. Returns whether any moved.
  bool advance();
  std::vector<Outcome> take_outcomes() { return std::exchange(outcomes_, {}); }

  // The experts of every move that is not yet published.
  std::vector<int32_t> moving() const;
  Uploads uploads() { return lender_.uploads(); }
  bool idle() const { return queued_.empty() && loading_.empty() && retiring_.empty(); }
  // Drops what is queued, and says whether the copies that were started are over.
  bool abandon();
  // How long one incoming expert has taken lately; zero until one has arrived.
  Seconds swap_time() const { return swap_time_; }
  // Swaps that found their expert in a lent slot, and so copied nothing in. Any thread may ask.
  uint64_t kept_uploads() const { return kept_uploads_; }

 private:
  struct Loading {
    Move move;
    char* slot;
    Transfer in;
    std::shared_ptr<Event> out;

    bool over() const { return (!in.done || in.done->done()) && (!out || out->done()); }
  };

  // What one edit unmapped.
  struct Retiring {
    std::vector<char*> slots;
    std::vector<Memory> records;
    uint64_t epoch;
    std::shared_ptr<Event> edited;
    std::optional<Receipt> receipt;
  };

  bool acknowledge();
  bool retire();
  bool publish();
  bool start();
  bool cancel_if_failed(const Loading& swap);
  void report(Move move, std::string failure);

  Backend& backend_;
  const View& view_;
  Ledger& ledger_;
  Store& store_;
  Lender lender_;
  std::deque<char*> free_;
  std::deque<Move> queued_;
  std::list<Loading> loading_;
  std::deque<Retiring> retiring_;
  std::vector<bool> busy_;
  std::vector<Outcome> outcomes_;
  int limit_ = 0, active_ = 0;
  Seconds swap_time_{0};
  std::atomic<uint64_t> kept_uploads_ = 0;
};

}  // namespace jmo
