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
  // Both are of one size class. With -1 for either, the other only gives up a slot, or only gains one.
  int incoming, outgoing;
};

struct Outcome {
  Move move;
  std::string failure;  // empty if the move was published
};

struct Range {
  char* start;
  size_t bytes;
};

// Not thread-safe. No method blocks.
class Swapper {
 public:
  Swapper(Backend& backend, const View& view, const Layers& layers, Ledger& ledger, Store& store);

  void add_slot(int size_class, char* slot) { classes_.at(size_class).free.push_back(slot); }
  char* take_slot(int size_class);
  // Of `slots` free ones, lends `lent` to captured calls. The rest bound the swaps that are loading or retiring.
  void reserve(int size_class, int slots, int lent);

  // A recall ends every loan. It is for an idle swapper, and nothing else may be called until it is over.
  bool has_loans() const;
  void start_recall();
  bool finish_recall();
  // With no loans and no swaps: forgets the slots in `ranges`, and queues moves of their experts to other slots.
  void withdraw(std::span<const Range> ranges);

  void queue(Move move);
  // Moves every swap on as far as it can go now. Returns whether any moved.
  bool advance();
  std::vector<Outcome> take_outcomes() { return std::exchange(outcomes_, {}); }

  // The experts of every move that is not yet published.
  std::vector<int32_t> moving() const;
  Uploads uploads();
  bool idle() const;
  // Drops what is queued, and says whether the copies that were started are over.
  bool abandon();
  // How long one incoming expert has taken lately; zero until one has arrived.
  Seconds swap_time() const { return swap_time_; }
  // Swaps that found their expert in a lent slot, and so copied nothing in. Any thread may ask.
  uint64_t kept_uploads() const { return kept_uploads_; }

 private:
  struct SizeClass {
    Lender lender;
    std::deque<char*> free = {};
    std::deque<Move> queued = {};
    int limit = 0, active = 0;
  };

  struct Loading {
    Move move;  // If both are the same expert, it moves to another slot.
    SizeClass* size_class;
    char* slot;
    Transfer in;
    std::shared_ptr<Event> out;

    bool over() const { return (!in.done || in.done->done()) && (!out || out->done()); }
  };

  // What one edit unmapped.
  struct Retiring {
    std::vector<std::pair<SizeClass*, char*>> slots;  // one for each move; null if it leaves none to reuse
    std::vector<Memory> records;
    uint64_t epoch;
    std::shared_ptr<Event> edited;
    std::optional<Receipt> receipt;
  };

  bool acknowledge();
  bool retire();
  bool publish();
  bool start(SizeClass& own);
  Transfer copy_slot(int expert, char* slot);
  bool cancel_if_failed(const Loading& swap);
  void report(Move move, std::string failure);
  void mark(Move move, bool busy);

  Backend& backend_;
  const View& view_;
  const Layers& layers_;
  Ledger& ledger_;
  Store& store_;
  const std::unique_ptr<Stream> stream_;
  std::deque<SizeClass> classes_;
  std::shared_ptr<Event> recalled_;
  std::list<Loading> loading_;
  std::deque<Retiring> retiring_;
  std::vector<bool> busy_;
  std::vector<Outcome> outcomes_;
  Seconds swap_time_{0};
  std::atomic<uint64_t> kept_uploads_ = 0;
};

}  // namespace jmo
