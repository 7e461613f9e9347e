// For a store on disk, decides which experts the map shows in RAM: the hottest of those that have been read and have no
// slot. A captured call finds them as it would with host="offloaded", and may upload them.
#pragma once

#include "store/record_cache.h"

namespace jmo {

// Not thread-safe.
class RamTier {
 public:
  // Every expert starts on disk. `capacities` has one for each size class.
  RamTier(const Layers& layers, RecordCache& cache, std::span<const int> capacities);

  bool has_room_for(int expert) const { return classes_[layers_.size_class(expert)].capacity > 0; }
  // The record that the map names for the expert. While the expert is losing its slot, it is the record that the slot
  // is being copied to.
  Hold& record(int expert) { return experts_.at(expert).record; }

  // A swap calls these as it publishes that an expert has lost a slot, or gained one. without_slot returns the expert's
  // new place. with_slot returns the record that the map named until now.
  Place without_slot(int expert);
  Hold with_slot(int expert);

  // See Store.
  void rank(std::span<const float> scores);
  void revise(Edit& edit, std::vector<Hold>& unmapped);

 private:
  enum Tier : uint8_t { kNowhere, kSlot, kRam, kDisk, kTiers };

  struct Expert {
    Hold record;
    float score = 0;
    Tier tier = kNowhere;
    uint8_t size_class = 0;
  };

  struct SizeClass {
    int capacity = 0;
    int count[kTiers] = {};
  };

  void revise(int size_class, Edit& edit, std::vector<Hold>& unmapped);
  void move(int expert, Tier tier);
  // Up to `count` of a class's experts in one tier, from the hottest or from the coldest.
  std::vector<int> first_of(int size_class, Tier tier, size_t count, bool hottest) const;

  const Layers& layers_;
  RecordCache& cache_;
  std::vector<Expert> experts_;
  std::vector<SizeClass> classes_;
};

}  // namespace jmo
