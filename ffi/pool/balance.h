// Divides a hosted call's misses between the CPU workers and PCIe, by their measured speeds.
//
// An upload takes the same time for any number of tokens. The workers read a record once and then compute for each
// choice, so they take the experts with the fewest.
#pragma once

#include <algorithm>
#include <cmath>
#include <span>

#include "pool/miss.h"

namespace jmo {

// Not thread-safe.
class Balance {
 public:
  struct Terms {
    double record_bytes, row_bytes;  // A row comes back over PCIe for each choice that the workers take.
    double pcie_seconds_per_byte;
    int uploads_under_way;
    uint32_t most_choices;  // for the workers
  };

  // A first guess, in which a worker reads 6 GB/s and multiplies one token by 20.
  explicit Balance(int workers) : to_read_(1 / (6e9 * workers)), to_multiply_(1 / (20e9 * workers)) {}

  // Moves the workers' share to the front, and returns its size.
  size_t divide(std::span<Miss> misses, const Terms& terms) {
    std::ranges::stable_sort(misses, {}, &Miss::choices);
    const double upload = terms.record_bytes * terms.pcie_seconds_per_byte;
    double on_cpu = 0, on_pcie = (misses.size() + terms.uploads_under_way) * upload;
    size_t taken = 0;
    uint32_t choices = 0;
    for (; taken < misses.size(); ++taken) {
      const uint32_t own = misses[taken].choices;
      const double saved = upload - own * terms.row_bytes * terms.pcie_seconds_per_byte;
      on_cpu += terms.record_bytes * (to_read_ + own * to_multiply_);
      if (on_cpu >= on_pcie || saved <= 0 || choices + own > terms.most_choices) break;
      on_pcie -= saved, choices += own;
    }
    read_ = taken * terms.record_bytes, multiplied_ = choices * terms.record_bytes;
    if (!taken) to_read_ *= kUnusedDiscount, to_multiply_ *= kUnusedDiscount;
    to_read_ = std::max(to_read_, kLeastCost), to_multiply_ = std::max(to_multiply_, kLeastCost);
    std::reverse(misses.begin() + taken,
                 misses.end());  // Lightest last, since no upload overlaps the last wave's work.
    return taken;
  }

  // Takes the time that the workers needed for their last share. Each of the two costs is corrected in proportion to
  // its part of the forecast. The error is capped, so that one stall does not stop the workers from being used.
  void learn(Seconds took) {
    const double reading = read_ * to_read_, forecast = reading + multiplied_ * to_multiply_;
    if (!forecast) return;
    const double error = std::clamp(took.count() / forecast, 0.5, 2.0);
    to_read_ *= std::pow(error, kGain * reading / forecast);
    to_multiply_ *= std::pow(error, kGain * (1 - reading / forecast));
  }

 private:
  static constexpr double kGain = 0.6;
  static constexpr double kUnusedDiscount = 0.995;  // so that the workers are tried again
  static constexpr double kLeastCost = 1e-13;

  double to_read_, to_multiply_;      // seconds for a byte of a record: once, and for each choice
  double read_ = 0, multiplied_ = 0;  // bytes, in the last share
};

}  // namespace jmo
