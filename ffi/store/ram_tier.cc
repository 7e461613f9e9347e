#include "store/ram_tier.h"

#include <cmath>

namespace jmo {
namespace {

constexpr int kMostFillsListed = 32;

// An edit may name an expert only once, and a swap may have named it already.
void add_change(Edit& edit, int expert, Place expected, Place next) {
  Change* const own = std::ranges::find(edit.change, edit.change + edit.count, uint64_t(expert), &Change::expert);
  if (own == edit.change + edit.count) edit.change[edit.count++] = {uint64_t(expert), expected, next};
  own->next = next;
}

}  // namespace

RamTier::RamTier(const Layers& layers, RecordCache& cache, std::span<const int> capacities)
    : layers_(layers), cache_(cache), experts_(layers.kinds.size() * layers.shape.experts) {
  for (const int capacity : capacities) classes_.push_back({capacity});
  for (int expert = 0; expert < int(experts_.size()); ++expert) {
    if (layers.has(expert)) experts_[expert].size_class = layers.size_class(expert), move(expert, kDisk);
  }
}

Place RamTier::without_slot(int expert) {
  const Hold& hold = record(expert);
  move(expert, hold ? kRam : kDisk);
  return hold ? in_store(hold->record) : kOnDisk;
}

Hold RamTier::with_slot(int expert) {
  move(expert, kSlot);
  cache_.forget(expert);
  return std::move(record(expert));
}

void RamTier::rank(std::span<const float> scores) {
  if (scores.size() != experts_.size())
    throw Error("", scores.size(), " scores do not fit ", experts_.size(), " experts");
  for (size_t expert = 0; expert < scores.size(); ++expert)
    experts_[expert].score = std::isnan(scores[expert]) ? -INFINITY : scores[expert];
}

void RamTier::revise(Edit& edit, std::vector<Hold>& unmapped) {
  for (size_t size_class = 0; size_class < classes_.size(); ++size_class) {
    const SizeClass& own = classes_[size_class];
    if (!own.capacity || (!own.count[kDisk] && own.count[kRam] <= own.capacity)) continue;
    revise(size_class, edit, unmapped);
    // Experts that return to their slots after a prompt leave room. A read that failed would only fail again.
    const int room = std::min({own.capacity - own.count[kRam], own.count[kDisk], kMostFillsListed});
    if (room > 0 && !cache_.has_failed() && cache_.is_quiet())
      cache_.read_ahead(first_of(size_class, kDisk, room, true));
  }
}

void RamTier::revise(int size_class, Edit& edit, std::vector<Hold>& unmapped) {
  const SizeClass& own = classes_[size_class];
  const auto score = [&](int expert) { return experts_[expert].score; };
  const auto excess = [&] { return own.count[kRam] - own.capacity; };
  std::vector<int> arrived = cache_.idle_experts(size_class);
  std::erase_if(arrived, [&](int expert) { return experts_[expert].tier != kDisk; });
  std::ranges::stable_sort(arrived, std::greater{}, score);
  std::vector<int> coldest = first_of(size_class, kRam, std::max<int>(0, excess() + arrived.size()), false);

  auto victim = coldest.begin();
  const auto unmap_victim = [&] {
    const int expert = *victim++;
    add_change(edit, expert, in_store(record(expert)->record), kOnDisk);
    cache_.forget(expert);
    unmapped.push_back(std::move(record(expert)));
    move(expert, kDisk);
  };
  while (excess() > 0 && victim != coldest.end() && edit.count < kMaxChanges) unmap_victim();
  for (const int expert : arrived) {
    const bool replaces = excess() >= 0;
    if (edit.count + 2 > kMaxChanges || (replaces && (victim == coldest.end() || score(expert) <= score(*victim))))
      break;
    if (!(record(expert) = cache_.find(expert))) continue;
    add_change(edit, expert, kOnDisk, without_slot(expert));
    if (replaces) unmap_victim();
  }
}

void RamTier::move(int expert, Tier tier) {
  Expert& own = experts_.at(expert);
  int* const count = classes_.at(own.size_class).count;
  --count[std::exchange(own.tier, tier)], ++count[tier];
}

std::vector<int> RamTier::first_of(int size_class, Tier tier, size_t count, bool hottest) const {
  std::vector<std::pair<float, int>> ranked;
  for (int expert = 0; count && expert < int(experts_.size()); ++expert) {
    const Expert& own = experts_[expert];
    if (own.tier == tier && own.size_class == size_class) ranked.emplace_back(hottest ? -own.score : own.score, expert);
  }
  std::vector<int> first(std::min(count, ranked.size()));
  std::ranges::partial_sort(ranked, ranked.begin() + first.size());
  for (size_t i = 0; i < first.size(); ++i) first[i] = ranked[i].second;
  return first;
}

}  // namespace jmo
