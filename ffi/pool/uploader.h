// Uploads a hosted call's misses in waves, so that one wave crosses PCIe while another is computed. With room to spare,
// the next layer's first waves follow before its ids are known.
#pragma once

#include <mutex>
#include <vector>

#include "pool/ledger.h"
#include "pool/miss.h"
#include "store/store.h"

namespace jmo {

// Slots for one wave.
struct Bank {
  std::vector<char*> slots;
  std::shared_ptr<Event> last_read;
};

// Uploads that have been queued. They stay good whatever the map does, since an expert's bytes never change.
struct Wave {
  Bank* bank;
  std::vector<Located> experts;
  std::shared_ptr<Event> arrived;
};

// Memory that uploads pass through: banks of one size, which are used in turn. The mutex orders the queueing of work,
// and the events order the work itself.
struct Staging {
  std::mutex mutex;
  std::vector<Bank> banks;
  size_t next_bank = 0;
  // Only in a prompt's own staging: the waves that ran ahead, their layer, and how many the next layer should get.
  std::vector<Wave> ahead;
  int ahead_layer = -1;
  size_t waves_ahead = 0;

  // Slots that are left over stay unused.
  void divide(std::span<char* const> slots, size_t count);
  // Takes the experts that ran ahead out of `misses` and returns them, and drops those that the call does not need.
  std::vector<Miss> claim(int layer, std::vector<Miss>& misses);
  // Of the waves that ran ahead, how many have arrived, and about how many experts have not.
  size_t arrived_waves() const;
  int uploads_under_way() const;
};

// The caller holds the mutex of any Staging that it passes.
class Uploader {
 public:
  Uploader(Backend& backend, const View& view, const Layers& layers, Ledger& ledger, Store& store);

  // The pool's own, in two banks.
  Staging& staging() { return staging_; }
  void add_staging(char* slot);

  // Queues the waves that were claimed, and then `misses`. The caller keeps their places from being reused.
  void run(Staging& staging, std::span<const Miss> misses, Evaluation& evaluation, Stream& compute);
  // Queues the layer's likeliest misses that are in RAM, and returns how many.
  size_t run_ahead(Staging& staging, int layer);
  // For the guesses of run_ahead: a call's choices, counted by id.
  void note_usage(int layer, std::span<const uint32_t> counts);

  // Borrows the records for `body`, in waves of up to the size of a bank.
  using Loans = std::span<const std::unique_ptr<Loan>>;
  void in_waves(const Staging& staging, std::span<const Miss> misses,
                const std::function<void(std::span<const Miss>, Loans)>& body);

  // Events after which nothing that has been queued touches `staging`.
  std::vector<std::shared_ptr<Event>> last_uses(const Staging& staging);
  double seconds_per_byte();
  const Traffic& traffic() const { return traffic_; }

 private:
  Wave send(Staging& staging, std::span<const Miss> misses, Loans loans);

  const View& view_;
  const Layers& layers_;
  Ledger& ledger_;
  Store& store_;
  Traffic traffic_;
  Staging staging_;
  std::vector<char*> staging_slots_;

  std::mutex mutex_;  // for the rest
  std::vector<float> usage_;
  double seconds_per_byte_ = 1 / 40e9;
  Transfer timed_;
  size_t timed_bytes_ = 0;
  const std::unique_ptr<Stream> stream_;
};

}  // namespace jmo
