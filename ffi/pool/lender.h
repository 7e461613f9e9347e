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
  uint64_t count = 0;            // of all that have gone through a lent slot
  std::vector<int32_t> on_hand;  // the experts that are still in one
};

// Of one size class. Not thread-safe.
class Lender {
 public:
  Lender(Board& board, int size_class) : board_(board), offers_(board.offers[size_class]) {}

  void set_quota(int slots) { quota_ = std::min(slots, kOffers); }
  int quota() const { return quota_; }
  int slots() const { return offered_ - seen_ + claims_.size(); }

  void add_to(Uploads& uploads) {
    collect();
    uploads.count += seen_ - recalled_;
    for (const auto& claim : claims_) uploads.on_hand.push_back(claim->expert());
  }

  // Whether a slot holds `expert`, or soon will.
  bool has(int expert) { return collect(), find(expert) != claims_.end(); }

  // Hands that slot over.
  std::shared_ptr<Claim> take(int expert) {
    const auto found = find(expert);
    const std::shared_ptr<Claim> claim = *found;
    claims_.erase(found);
    return claim;
  }

  // Puts free slots on offer, up to the quota. To keep half the quota on offer, it first frees the oldest uploads that
  // no swap has asked for.
  void restock(std::deque<char*>& free) {
    collect();
    for (const auto& claim : claims_) claim->done();  // Noted now, because tickets wrap round.
    while (!claims_.empty() && (slots() > quota_ || 2 * int(claims_.size()) > quota_) && claims_.front()->done() &&
           claims_.front()->failure().empty()) {
      free.push_back(claims_.front()->slot());
      claims_.pop_front();
    }
    for (; slots() < quota_ && !free.empty(); free.pop_front()) {
      Offer& offer = offers_.ring[offered_ % kOffers];
      atomic::store(offer.claim, uint64_t{0});
      atomic::store(offer.slot, in_slot(free.front()));
      atomic::store(offers_.count, ++offered_);  // Pairs with the load in claim_slots.
    }
  }

  // After an edit that recalled the offers from `claimed` on. Takes every slot back and returns true, unless a call
  // still has one.
  bool take_back(uint64_t claimed, std::deque<char*>& free) {
    collect();
    const auto is_idle = [](const std::shared_ptr<Claim>& claim) { return claim->done() && claim->failure().empty(); };
    if (seen_ < claimed || !std::ranges::all_of(claims_, is_idle)) return false;
    for (; !claims_.empty(); claims_.pop_front()) free.push_back(claims_.front()->slot());
    for (; seen_ < offered_; ++seen_, ++recalled_) free.push_back(address(offers_.ring[seen_ % kOffers].slot));
    return true;
  }

 private:
  using Claims = std::deque<std::shared_ptr<Claim>>;

  Claims::iterator find(int expert) { return std::ranges::find(claims_, expert, &Claim::expert); }

  void collect() {
    for (; seen_ < offered_; ++seen_) {
      const Offer& offer = offers_.ring[seen_ % kOffers];
      const uint64_t word = atomic::load(offer.claim);
      if (!word) return;
      claims_.push_back(std::make_shared<Claim>(board_, address(offer.slot), word));
    }
  }

  Board& board_;
  Offers& offers_;
  int quota_ = 0;
  uint64_t offered_ = 0, seen_ = 0, recalled_ = 0;
  Claims claims_;  // oldest first
};

}  // namespace jmo
