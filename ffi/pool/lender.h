// Lends empty slots to captured calls, which upload through them. An expert that a call missed is then already on the
// device if the policy wants it, and crosses PCIe once instead of twice. The map changes only as in any swap.
#pragma once

#include <algorithm>
#include <deque>

#include "store/backend.h"

namespace jmo {

// Whether the call that had `ticket` has left `lane`. Pairs with leave_lane.
inline bool has_left(const Board& board, int lane, uint32_t ticket) {
  return int32_t(atomic::load(board.left[lane]) - ticket) >= 0;
}

// A lent slot that a call has claimed. It holds the expert once the call has left.
class Claim final : public Event {
 public:
  Claim(const Board& board, char* slot, uint64_t word) : board_(board), slot_(slot), word_(word) {}

  char* slot() const { return slot_; }
  int expert() const { return uint32_t(word_) / kLanes; }
  bool done() override { return done_ = done_ || has_left(board_, uint32_t(word_) % kLanes, word_ >> 32); }
  std::string failure() override { return atomic::load(board_.status) == kHealthy ? "" : "the pool failed"; }
  Seconds since(Event&) override { return Seconds(0); }

 private:
  const Board& board_;
  char* const slot_;
  const uint64_t word_;
  bool done_ = false;
};

struct Uploads {
  uint64_t count;                // of all that have gone through a lent slot
  std::vector<int32_t> on_hand;  // the experts that are still in one
};

// Not thread-safe.
class Lender {
 public:
  explicit Lender(Board& board) : board_(board) {}

  void set_quota(int slots) { quota_ = std::min(slots, kOffers); }
  int quota() const { return quota_; }
  int slots() const { return offered_ - seen_ + claims_.size(); }

  Uploads uploads() {
    collect();
    Uploads uploads{seen_};
    for (const auto& claim : claims_) uploads.on_hand.push_back(claim->expert());
    return uploads;
  }

  // Hands over the slot that holds `expert`, or soon will, if there is one.
  std::shared_ptr<Claim> take(int expert) {
    collect();
    const auto found = std::find_if(claims_.begin(), claims_.end(), [&](auto& c) { return c->expert() == expert; });
    if (found == claims_.end()) return nullptr;
    const std::shared_ptr<Claim> claim = *found;
    claims_.erase(found);
    return claim;
  }

  // Keeps half the quota on offer, at the cost of the oldest uploads that nobody asked for.
  void restock(std::deque<char*>& free) {
    collect();
    for (const auto& claim : claims_) claim->done();  // Noted now, because tickets wrap round.
    while (!claims_.empty() && (slots() > quota_ || 2 * int(claims_.size()) > quota_) && claims_.front()->done() &&
           claims_.front()->failure().empty()) {
      free.push_back(claims_.front()->slot());
      claims_.pop_front();
    }
    for (; slots() < quota_ && !free.empty(); free.pop_front()) {
      Offer& offer = board_.offer[offered_ % kOffers];
      atomic::store(offer.claim, uint64_t{0});
      atomic::store(offer.slot, in_slot(free.front()));
      atomic::store(board_.offered, ++offered_);  // Pairs with the load in claim_slots.
    }
  }

 private:
  void collect() {
    for (; seen_ < offered_; ++seen_) {
      const Offer& offer = board_.offer[seen_ % kOffers];
      const uint64_t word = atomic::load(offer.claim);
      if (!word) return;
      claims_.push_back(std::make_shared<Claim>(board_, address(offer.slot), word));
    }
  }

  Board& board_;
  int quota_ = 0;
  uint64_t offered_ = 0, seen_ = 0;
  std::deque<std::shared_ptr<Claim>> claims_;  // oldest first
};

}  // namespace jmo
