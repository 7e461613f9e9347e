#include "pool/swapper.h"

namespace jmo {

char* Swapper::take_slot() {
  if (free_.empty()) throw Error("no slot is free");
  char* slot = free_.front();
  free_.pop_front();
  return slot;
}

void Swapper::reserve(int slots, int lent) {
  if (int(free_.size()) + lender_.slots() < slots) throw Error("", slots, " swaps need as many free slots");
  lender_.set_quota(lent);
  limit_ = slots - lender_.quota();
}

void Swapper::queue(Move move) {
  const int experts = view_.layers * view_.shape.experts;
  busy_.resize(experts);
  const auto movable = [&](int expert, bool resident) {
    return expert >= 0 && expert < experts && !busy_[expert] && is_resident(ledger_.place(expert)) == resident;
  };
  if (!movable(move.outgoing, true) || (move.incoming != -1 && !movable(move.incoming, false))) {
    throw Error("cannot swap expert ", move.incoming, " in for ", move.outgoing,
                ": the first must have no slot, the second must have one, and neither may be moving");
  }
  busy_[move.outgoing] = true;
  if (move.incoming != -1) busy_[move.incoming] = true;
  queued_.push_back(move);
}

bool Swapper::advance() {
  bool moved = acknowledge();
  moved |= publish();
  moved |= acknowledge();
  moved |= retire();
  moved |= start();
  lender_.restock(free_);
  return moved;
}

std::vector<int32_t> Swapper::moving() const {
  std::vector<int32_t> experts;
  for (size_t expert = 0; expert < busy_.size(); ++expert) {
    if (busy_[expert]) experts.push_back(expert);
  }
  return experts;
}

bool Swapper::abandon() {
  queued_.clear();
  return std::all_of(loading_.begin(), loading_.end(), [](const Loading& swap) { return swap.over(); });
}

// The board has one receipt, so the next edit waits until this has read it.
bool Swapper::acknowledge() {
  if (retiring_.empty() || retiring_.back().receipt || !retiring_.back().edited->done()) return false;
  Retiring& last = retiring_.back();
  if (const std::string failure = last.edited->failure(); !failure.empty()) throw Error("publishing failed: ", failure);
  if (view_.board->receipt.refused) throw Error("the device's map differs from the host's");
  last.receipt = view_.board->receipt;
  return true;
}

bool Swapper::retire() {
  bool moved = false;
  for (; !retiring_.empty() && retiring_.front().receipt; retiring_.pop_front(), moved = true) {
    const Retiring& oldest = retiring_.front();
    for (int lane = 0; lane < kLanes; ++lane) {
      const uint32_t turn = oldest.receipt->turn[lane];
      if (turn % 2 && !has_left(*view_.board, lane, turn)) return moved;
    }
    // A call that failed may have left a worker behind, so nothing is reused after that. Pairs with fail_pool.
    if (ledger_.has_readers_before(oldest.epoch) || atomic::load(view_.board->status) != kHealthy) return moved;
    free_.insert(free_.end(), oldest.slots.begin(), oldest.slots.end());
    active_ -= oldest.slots.size();
  }
  return moved;
}

bool Swapper::publish() {
  if (!retiring_.empty() && !retiring_.back().receipt) return false;
  const size_t before = loading_.size();
  Edit edit;
  Retiring unmapped{};
  for (auto swap = loading_.begin(); swap != loading_.end() && edit.count + 2 <= kMaxChanges;) {
    if (!swap->over()) {
      ++swap;
      continue;
    }
    if (!cancel_if_failed(*swap)) {
      const auto [incoming, outgoing] = swap->move;
      const Place old_slot = ledger_.place(outgoing);
      edit.change[edit.count++] = {uint64_t(outgoing), old_slot, store_.place(outgoing)};
      unmapped.slots.push_back(address(old_slot));
      if (incoming != -1) {
        edit.change[edit.count++] = {uint64_t(incoming), ledger_.place(incoming), in_slot(swap->slot)};
        unmapped.records.push_back(store_.drop(incoming));
        if (dynamic_cast<Claim*>(swap->in.done.get())) {
          ++kept_uploads_;
        } else {
          const Seconds took = swap->in.done->since(*swap->in.begun);
          swap_time_ += swap_time_.count() ? (std::min(took, 3 * swap_time_) - swap_time_) / 8 : took;
        }
      }
      report(swap->move, {});
    }
    swap = loading_.erase(swap);
  }
  if (edit.count) {
    // Listed before the edit is tried, so that the records outlive a failure of it.
    Retiring& last = retiring_.emplace_back(std::move(unmapped));
    last.epoch = ledger_.apply({edit.change, size_t(edit.count)});
    if (view_.map) {
      last.edited = backend_.edit(view_, edit, &view_.board->receipt);
    } else {
      last.receipt = Receipt{};  // Every call is hosted, so the ledger is the only map.
    }
  }
  return loading_.size() != before;
}

bool Swapper::start() {
  bool moved = false;
  for (; !queued_.empty() && (active_ < limit_ || queued_.front().incoming == -1); queued_.pop_front(), moved = true) {
    Loading swap{queued_.front(), nullptr, {}, nullptr};
    if (const std::shared_ptr<Claim> claim = lender_.take(swap.move.incoming)) {
      swap.slot = claim->slot();
      swap.in = {claim, claim};
    } else if (swap.move.incoming != -1) {
      if (free_.empty()) break;  // Slots beyond a lowered quota are still on loan.
      swap.slot = take_slot();
      swap.in = store_.swap_in(swap.move.incoming, swap.slot);
    }
    loading_.push_back(swap);
    ++active_;
    loading_.back().out = store_.write_back(swap.move.outgoing, address(ledger_.place(swap.move.outgoing)));
  }
  return moved;
}

// Both copies are over, and neither target was ever mapped, so they are free at once.
bool Swapper::cancel_if_failed(const Loading& swap) {
  std::string failure = swap.in.done ? swap.in.done->failure() : "";
  if (failure.empty() && swap.out) failure = swap.out->failure();
  if (failure.empty()) return false;
  if (swap.slot) free_.push_back(swap.slot);
  store_.drop(swap.move.outgoing);
  --active_;
  report(swap.move, std::move(failure));
  return true;
}

void Swapper::report(Move move, std::string failure) {
  busy_[move.outgoing] = false;
  if (move.incoming != -1) busy_[move.incoming] = false;
  outcomes_.push_back({move, std::move(failure)});
}

}  // namespace jmo
