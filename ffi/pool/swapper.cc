#include "pool/swapper.h"

namespace jmo {

namespace {

// Moves that need no spare slot of their own go this many at a time: enough to keep PCIe busy between two steps.
constexpr int kFillsAtOnce = kMaxChanges;

// Whether the workers are still on a request from this turn of the lane or an earlier one; see take_over. A later
// request shows that they have finished, since the mailbox stays closed until then.
bool has_late_workers(const Board& board, int lane, uint32_t turn) {
  return int32_t(atomic::load(board.request[lane]) - turn) <= 0 && !is_answered(board, lane);
}

bool contains(std::span<const Range> ranges, const char* slot) {
  return std::ranges::any_of(ranges,
                             [&](Range range) { return range.start <= slot && slot < range.start + range.bytes; });
}

}  // namespace

Swapper::Swapper(Backend& backend, const View& view, const Layers& layers, Ledger& ledger, Store& store)
    : backend_(backend), view_(view), layers_(layers), ledger_(ledger), store_(store), stream_(backend.new_stream()) {
  for (int index = 0; index < kSizeClasses; ++index) classes_.push_back({Lender(*view.board, index)});
}

char* Swapper::take_slot(int size_class) {
  std::deque<char*>& free = classes_.at(size_class).free;
  if (free.empty()) throw Error("no slot is free");
  char* slot = free.front();
  free.pop_front();
  return slot;
}

void Swapper::reserve(int size_class, int slots, int lent) {
  SizeClass& own = classes_.at(size_class);
  if (int(own.free.size()) + own.lender.slots() < slots) throw Error("", slots, " swaps need as many free slots");
  own.lender.set_quota(lent);
  own.limit = slots - own.lender.quota();
}

bool Swapper::has_loans() const {
  return std::ranges::any_of(classes_, [](const SizeClass& own) { return own.lender.slots() > 0; });
}

void Swapper::start_recall() {
  Edit edit;
  edit.recalls = true;
  recalled_ = backend_.edit(view_, edit, &view_.board->receipt);
}

bool Swapper::finish_recall() {
  if (!recalled_->done()) return false;
  if (const std::string failure = recalled_->failure(); !failure.empty()) throw Error("a recall failed: ", failure);
  bool all = true;
  for (int index = 0; index < kSizeClasses; ++index) {
    all &= classes_[index].lender.take_back(view_.board->receipt.claimed[index], classes_[index].free);
  }
  return all;
}

void Swapper::withdraw(std::span<const Range> ranges) {
  for (SizeClass& own : classes_) {
    std::erase_if(own.free, [&](char* slot) { return contains(ranges, slot); });
    own.lender.set_quota(0), own.limit = 0;
  }
  const std::vector<Place> places = ledger_.places();
  busy_.resize(places.size());
  for (int expert = 0; expert < int(places.size()); ++expert) {
    if (!is_resident(places[expert]) || !contains(ranges, address(places[expert]))) continue;
    SizeClass& own = classes_[layers_.size_class(expert)];
    if (own.queued.size() == own.free.size()) throw Error("no slot is free for expert ", expert, " to move to");
    own.queued.push_back({expert, expert});
    mark(own.queued.back(), true);
  }
}

void Swapper::queue(Move move) {
  const auto [incoming, outgoing] = move;
  busy_.resize(view_.layers * view_.shape.experts);
  const auto movable = [&](int expert, bool resident) {
    return expert == -1 || (layers_.has(expert) && !busy_[expert] && is_resident(ledger_.place(expert)) == resident);
  };
  if (incoming == outgoing || !movable(outgoing, true) || !movable(incoming, false)) {
    throw Error("cannot swap expert ", incoming, " in for ", outgoing,
                ": the first must have no slot, the second must have one, and neither may be moving");
  }
  const int size_class = layers_.size_class(std::max(incoming, outgoing));
  if (std::min(incoming, outgoing) != -1 && layers_.size_class(std::min(incoming, outgoing)) != size_class) {
    throw Error("cannot swap expert ", incoming, " in for ", outgoing, ": their slots differ in size");
  }
  mark(move, true);
  classes_[size_class].queued.push_back(move);
}

bool Swapper::advance() {
  bool moved = acknowledge();
  moved |= publish();
  moved |= acknowledge();
  moved |= retire();
  for (SizeClass& own : classes_) {
    moved |= start(own);
    own.lender.restock(own.free);
  }
  return moved;
}

Uploads Swapper::uploads() {
  Uploads uploads;
  for (SizeClass& own : classes_) own.lender.add_to(uploads);
  return uploads;
}

bool Swapper::idle() const {
  const auto has_queue = [](const SizeClass& own) { return !own.queued.empty(); };
  return loading_.empty() && retiring_.empty() && std::ranges::none_of(classes_, has_queue);
}

std::vector<int32_t> Swapper::moving() const {
  std::vector<int32_t> experts;
  for (size_t expert = 0; expert < busy_.size(); ++expert) {
    if (busy_[expert]) experts.push_back(expert);
  }
  return experts;
}

bool Swapper::abandon() {
  for (SizeClass& own : classes_) own.queued.clear();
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
      if (lane < kMailboxes && has_late_workers(*view_.board, lane, turn)) return moved;
    }
    // A call that failed may have left a worker behind, so nothing is reused after that. Pairs with fail_pool.
    if (ledger_.has_readers_before(oldest.epoch) || atomic::load(view_.board->status) != kHealthy) return moved;
    for (const auto& [own, slot] : oldest.slots) {
      if (slot) own->free.push_back(slot);
      --own->active;
    }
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
      char* old_slot = nullptr;
      if (outgoing != -1 && outgoing != incoming) {
        old_slot = address(ledger_.place(outgoing));
        edit.change[edit.count++] = {uint64_t(outgoing), in_slot(old_slot), store_.place(outgoing)};
      }
      unmapped.slots.emplace_back(swap->size_class, old_slot);
      if (incoming != -1)
        edit.change[edit.count++] = {uint64_t(incoming), ledger_.place(incoming), in_slot(swap->slot)};
      if (incoming != -1 && incoming != outgoing) {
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
  store_.revise(edit, unmapped.records);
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
  return edit.count || loading_.size() != before;
}

bool Swapper::start(SizeClass& own) {
  bool moved = false;
  for (; !own.queued.empty(); own.queued.pop_front(), moved = true) {
    Loading swap{own.queued.front(), &own, nullptr, {}, nullptr};
    const auto [incoming, outgoing] = swap.move;
    const bool evicts = outgoing != -1 && outgoing != incoming;
    if (incoming != -1 && own.active >= (evicts ? own.limit : kFillsAtOnce)) break;
    const bool is_lent = own.lender.has(incoming), needs_slot = incoming != -1 && !is_lent;
    if (needs_slot && own.free.empty()) break;  // until a slot retires
    if (!store_.prepare_swap(needs_slot && incoming != outgoing ? incoming : -1, evicts ? outgoing : -1)) break;
    if (is_lent) {
      const std::shared_ptr<Claim> claim = own.lender.take(incoming);
      swap.slot = claim->slot();
      swap.in = {claim, claim};
    } else if (needs_slot) {
      swap.slot = own.free.front();
      own.free.pop_front();
      swap.in = incoming == outgoing ? copy_slot(incoming, swap.slot) : store_.swap_in(incoming, swap.slot);
    }
    loading_.push_back(swap);
    ++own.active;
    if (evicts) loading_.back().out = store_.write_back(outgoing, address(ledger_.place(outgoing)));
  }
  return moved;
}

Transfer Swapper::copy_slot(int expert, char* slot) {
  stream_->copy(slot, address(ledger_.place(expert)), layers_.kind_of(expert).record_bytes());
  return {nullptr, stream_->record()};
}

// Both copies are over, and neither target was ever mapped, so they are free at once.
bool Swapper::cancel_if_failed(const Loading& swap) {
  std::string failure = swap.in.done ? swap.in.done->failure() : "";
  if (failure.empty() && swap.out) failure = swap.out->failure();
  if (failure.empty()) return false;
  if (swap.move.incoming == swap.move.outgoing) throw Error("moving an expert to another slot failed: ", failure);
  if (swap.slot) swap.size_class->free.push_back(swap.slot);
  if (swap.move.outgoing != -1) store_.drop(swap.move.outgoing);
  --swap.size_class->active;
  report(swap.move, std::move(failure));
  return true;
}

void Swapper::report(Move move, std::string failure) {
  mark(move, false);
  if (move.incoming != move.outgoing) outcomes_.push_back({move, std::move(failure)});
}

void Swapper::mark(Move move, bool busy) {
  for (const int expert : {move.incoming, move.outgoing}) {
    if (expert != -1) busy_[expert] = busy;
  }
}

}  // namespace jmo
