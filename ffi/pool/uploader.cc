#include "pool/uploader.h"

#include <algorithm>
#include <cmath>
#include <utility>

namespace jmo {

void Staging::divide(std::span<char* const> slots, size_t count) {
  banks.resize(count);
  const size_t size = slots.size() / count;
  for (size_t i = 0; i < count; ++i) banks[i].slots.assign(slots.begin() + i * size, slots.begin() + (i + 1) * size);
}

std::vector<Miss> Staging::claim(int layer, std::vector<Miss>& misses) {
  if (layer != ahead_layer) ahead.clear();
  std::vector<Miss> claimed;
  for (Wave& wave : ahead) {
    std::erase_if(wave.experts, [&](const Located& expert) {
      const auto miss = std::ranges::find(misses, expert.id, &Miss::id);
      if (miss == misses.end()) return true;
      claimed.push_back(*miss), misses.erase(miss);
      return false;
    });
  }
  return claimed;
}

size_t Staging::arrived_waves() const {
  return std::ranges::find_if(ahead, [](const Wave& wave) { return !wave.arrived->done(); }) - ahead.begin();
}

int Staging::uploads_under_way() const {
  const size_t waves = ahead.size() - arrived_waves();
  return waves ? (waves - 0.5) * banks[0].slots.size() : 0;
}

Uploader::Uploader(Backend& backend, const View& view, const Layers& layers, Ledger& ledger, Store& store)
    : view_(view), layers_(layers), ledger_(ledger), store_(store), stream_(backend.new_stream()) {}

void Uploader::add_staging(char* slot) {
  std::lock_guard lock(staging_.mutex);
  for (const Bank& bank : staging_.banks) {
    if (bank.last_read) stream_->wait_for(bank.last_read);  // The banks are about to be drawn anew.
  }
  staging_slots_.push_back(slot);
  staging_.divide(staging_slots_, 2);
}

void Uploader::run(Staging& staging, std::span<const Miss> misses, Evaluation& evaluation, Stream& compute) {
  const auto evaluate = [&](std::span<const Wave> waves) {
    std::vector<Located> experts;
    for (const Wave& wave : waves) experts.insert(experts.end(), wave.experts.begin(), wave.experts.end());
    if (experts.empty()) return;
    compute.wait_for(waves.back().arrived);
    evaluation.on_device(experts);
    const std::shared_ptr<Event> read = compute.record();
    for (const Wave& wave : waves) wave.bank->last_read = read;
  };
  if (const size_t arrived = staging.arrived_waves(); !staging.ahead.empty()) {
    // Enough to keep PCIe busy until now. More would take experts from the workers, or ones that no token chose.
    staging.waves_ahead = std::min(std::max(arrived + arrived / 4 + 2, staging.waves_ahead - 1), staging.banks.size());
    const std::vector<Wave> ahead = std::exchange(staging.ahead, {});
    evaluate(std::span(ahead).first(arrived));
    for (const Wave& wave : std::span(ahead).subspan(arrived)) evaluate({&wave, 1});
  }
  in_waves(staging, misses, [&](std::span<const Miss> part, Loans loans) {
    const Wave wave = send(staging, part, loans);
    evaluate({&wave, 1});
  });
}

size_t Uploader::run_ahead(Staging& staging, int layer) {
  staging.ahead.clear(), staging.ahead_layer = layer;
  if (layer >= view_.layers) return 0;
  const int first = layer * view_.shape.experts;
  Ledger::Reader places(ledger_, first, view_.shape.experts);
  std::vector<Miss> misses;
  for (int id = 0; id < layers_.kinds[layer].experts; ++id) {
    if (!is_resident(places[id]) && places[id] != kOnDisk) misses.push_back({layer, id, places[id]});
  }
  if (misses.empty()) return 0;
  if (std::lock_guard lock(mutex_); !usage_.empty())
    std::ranges::stable_sort(misses, std::greater{}, [&](const Miss& miss) { return usage_[first + miss.id]; });
  misses.resize(std::min(misses.size(), staging.waves_ahead * staging.banks[0].slots.size()));
  places.extend_to(std::make_shared<HostEvent>());  // Never set, in case a copy throws while others run.
  in_waves(staging, misses, [&](auto part, Loans loans) { staging.ahead.push_back(send(staging, part, loans)); });
  places.extend_to(staging.ahead.back().arrived);
  return misses.size();
}

void Uploader::note_usage(int layer, std::span<const uint32_t> counts) {
  std::lock_guard lock(mutex_);
  usage_.resize(view_.layers * view_.shape.experts);
  float* const usage = &usage_[layer * view_.shape.experts];
  for (size_t id = 0; id < counts.size(); ++id) usage[id] = usage[id] * 0.75f + counts[id];
}

void Uploader::in_waves(const Staging& staging, std::span<const Miss> misses,
                        const std::function<void(std::span<const Miss>, Loans)>& body) {
  if (misses.empty()) return;
  const size_t wave = staging.banks.empty() ? 0 : staging.banks[0].slots.size();
  if (!wave) throw Error("a call missed in a pool without staging");
  std::vector<std::unique_ptr<Loan>> loans;
  for (size_t first = 0, count; first < misses.size(); first += count) {
    // As far ahead as the store has records, so that the disk never waits for this wave's work.
    while (loans.size() < misses.size()) {
      const Miss& miss = misses[loans.size()];
      auto loan = store_.borrow(miss.layer * view_.shape.experts + miss.id, miss.place, loans.size() == first);
      if (!loan) break;
      loans.push_back(std::move(loan));
    }
    count = std::min(wave, loans.size() - first);
    body(misses.subspan(first, count), {&loans[first], count});
    for (size_t i = 0; i < count; ++i) loans[first + i].reset();
  }
}

Wave Uploader::send(Staging& staging, std::span<const Miss> misses, Loans loans) {
  Wave wave{&staging.banks[staging.next_bank++ % staging.banks.size()]};
  if (wave.bank->last_read) stream_->wait_for(wave.bank->last_read);
  std::unique_lock lock(mutex_);
  const bool is_timed = !timed_.done;
  lock.unlock();
  const std::shared_ptr<Event> begun = is_timed ? stream_->record() : nullptr;
  for (size_t i = 0; i < misses.size(); ++i) {
    loans[i]->upload(wave.bank->slots[i], *stream_, traffic_, view_.timeout());
    wave.experts.push_back({misses[i].id, wave.bank->slots[i]});
  }
  wave.arrived = stream_->record();
  lock.lock();
  if (is_timed)
    timed_ = {begun, wave.arrived}, timed_bytes_ = misses.size() * layers_.kinds[misses[0].layer].record_bytes();
  return wave;
}

std::vector<std::shared_ptr<Event>> Uploader::last_uses(const Staging& staging) {
  std::vector<std::shared_ptr<Event>> events{stream_->record()};
  for (const Bank& bank : staging.banks) {
    if (bank.last_read) events.push_back(bank.last_read);
  }
  return events;
}

// The measured cost of PCIe. Each call takes in the last timed wave, and has the next wave timed. A sample is capped,
// so that one stall does not stop uploads from being used.
double Uploader::seconds_per_byte() {
  std::lock_guard lock(mutex_);
  if (timed_.done && timed_.done->done()) {
    const Transfer timed = std::exchange(timed_, {});
    const double sample = timed.done->since(*timed.begun).count() / timed_bytes_;
    seconds_per_byte_ *= std::pow(std::clamp(sample / seconds_per_byte_, 0.5, 2.0), 0.3);
  }
  return seconds_per_byte_;
}

}  // namespace jmo
