#include "pool/hosted.h"

#include <algorithm>
#include <optional>
#include <utility>

#include "workers/workers.h"

namespace jmo {
namespace {

// A prompt's staging is cut into banks. Smaller banks come free sooner, but each wave costs three launches.
constexpr size_t kFewestSlotsInBank = 8, kMostBanks = 12;

std::vector<uint32_t> count_by_id(const CallRouting& routing, int experts) {
  std::vector<uint32_t> counts(experts);
  for (const int32_t id : routing.ids) {
    if (id >= 0 && id < experts) ++counts[id];
  }
  return counts;
}

// Without `counts`, it takes every expert.
std::vector<Located> find_residents(const Ledger::Reader& places, int experts, std::span<const uint32_t> counts) {
  std::vector<Located> residents;
  for (int id = 0; id < experts; ++id) {
    if (is_resident(places[id]) && (counts.empty() || counts[id])) residents.push_back({id, address(places[id])});
  }
  return residents;
}

bool is_in_ram(const Miss& miss) { return miss.place != kOnDisk; }

// Those on disk come last, so that their reads have the most time.
std::vector<Miss> find_misses(const Ledger::Reader& places, int layer, std::span<const uint32_t> counts) {
  std::vector<Miss> misses;
  for (int id = 0; id < int(counts.size()); ++id) {
    if (counts[id] && !is_resident(places[id])) misses.push_back({layer, id, places[id], counts[id]});
  }
  std::ranges::stable_partition(misses, is_in_ram);
  return misses;
}

std::vector<int> ids_of(std::span<const Miss> misses) {
  std::vector<int> ids;
  for (const Miss& miss : misses) ids.push_back(miss.id);
  return ids;
}

}  // namespace

HostedCalls::HostedCalls(Backend& backend, const View& view, const Layers& layers, Ledger& ledger, Store& store,
                         RoutingLog& log, Workers& workers)
    : backend_(backend),
      view_(view),
      layers_(layers),
      ledger_(ledger),
      store_(store),
      log_(log),
      workers_(workers),
      readback_(backend, view, workers),
      uploader_(backend, view, layers, ledger, store),
      balance_(workers.count()) {}

int64_t HostedCalls::begin_prompt(std::vector<const void*> layer_operands, std::span<char* const> slots) {
  const auto prompt = std::make_shared<Prompt>();
  prompt->layer_operands = std::move(layer_operands);
  Staging& room = prompt->staging;
  if (slots.size() >= 2) room.divide(slots, std::clamp<size_t>(slots.size() / kFewestSlotsInBank, 2, kMostBanks));
  room.waves_ahead = (room.banks.size() + 1) / 2;
  std::unique_lock listing(prompts_mutex_);
  const int64_t id = ++last_prompt_;
  prompts_[id] = prompt;
  listing.unlock();
  if (std::lock_guard lock(room.mutex); !room.banks.empty()) run_ahead(room, 0);
  return id;
}

// If it throws, the prompt stays listed, so that drained() waits for its room.
void HostedCalls::end_prompt(int64_t id) {
  std::unique_lock listing(prompts_mutex_);
  const auto found = prompts_.find(id);
  if (found == prompts_.end()) throw Error("no prompt has the number ", id);
  const std::shared_ptr<Prompt> prompt = found->second;
  listing.unlock();
  Staging& room = prompt->staging;
  std::unique_lock lock(room.mutex);
  if (!room.banks.empty()) {
    for (const auto& event : uploader_.last_uses(room)) event->wait(view_.timeout(), "a prompt's last uploads");
  }
  if (prompt->broken) throw Error("an earlier call failed");
  room.ahead.clear(), room.banks.clear();  // for a call that has found the prompt, and has yet to take the mutex
  lock.unlock();
  listing.lock();
  prompts_.erase(id);
}

std::pair<std::shared_ptr<HostedCalls::Prompt>, int> HostedCalls::find_prompt(const Call& call) {
  if (call.dy) return {};
  std::lock_guard lock(prompts_mutex_);
  for (const auto& [id, prompt] : prompts_) {
    const std::vector<const void*>& operands = prompt->layer_operands;
    if (const auto found = std::ranges::find(operands, call.layer); found != operands.end())
      return {prompt, found - operands.begin()};
  }
  return {};
}

void HostedCalls::run(const Call& call) {
  const std::unique_ptr<Stream> compute = backend_.stream_of(view_, call);
  collect();
  const auto [prompt, known_layer] = find_prompt(call);
  const std::shared_ptr<Readback::Pending> pending = prompt ? readback_.reserve(call, known_layer) : nullptr;
  std::optional<CallRouting> routing;
  if (!pending) routing = readback_.read(call, *compute);
  const int layer = pending ? known_layer : routing->layer;
  if (layer < 0 || layer >= view_.layers) throw Error("a call named layer ", layer, " of a pool with ", view_.layers);
  const Kind& kind = layers_.kinds[layer];

  std::unique_lock<std::mutex> room_lock;
  if (prompt) room_lock = std::unique_lock(prompt->staging.mutex);
  Staging* const room = prompt && !prompt->staging.banks.empty() ? &prompt->staging : nullptr;
  if (room && std::exchange(prompt->broken, true)) throw Error("an earlier call failed");
  Ledger::Reader places(ledger_, layer * view_.shape.experts, view_.shape.experts);
  places.extend_to(std::make_shared<HostEvent>());  // Never set: after a throw, kernels may still read these places.
  std::vector<uint32_t> counts;
  if (routing) counts = count_by_id(*routing, kind.experts);
  const std::vector<Located> residents = find_residents(places, kind.experts, counts);
  const bool needs_ids = int(residents.size()) < kind.experts;

  const std::unique_ptr<Evaluation> evaluation =
      backend_.evaluate(view_, call, kind, pending ? pending->for_device : RoutingCopy{}, workers_);
  if (pending) readback_.expect(pending, compute->record(), needs_ids);
  evaluation->note_counts(counts);
  evaluation->on_device(residents);  // These keep the device busy while the host waits for the ids.
  if (pending && needs_ids) {
    routing = readback_.await(*pending);
    evaluation->note_counts(counts = count_by_id(*routing, kind.experts));
  }
  const Counters of_misses =
      routing ? serve({call, *routing, kind, *evaluation, *compute}, find_misses(places, layer, counts), room)
              : Counters{};
  evaluation->combine();
  const std::shared_ptr<Event> combined = compute->record();
  places.extend_to(combined);
  if (std::lock_guard lock(sharing_mutex_); of_misses.cpu_experts) combined_ = combined;
  if (prompt && layer + 1 < int(prompt->layer_operands.size())) {
    if (call.tokens >= view_.shape.experts) read_ahead(layer + 1);
    if (room) run_ahead(*room, layer + 1);
  }
  if (room) prompt->broken = false;

  if (call.dy) return;  // A gradient is not usage.
  if (routing) collect(), uploader_.note_usage(layer, counts);
  std::lock_guard lock(totals_mutex_);
  ++totals_.calls, totals_.routing_waits += routing.has_value();
  if (routing) account(*routing, of_misses);
}

// Queues the misses by their routes, and counts them. Those that were uploaded ahead of the call were counted then.
Counters HostedCalls::serve(const Underway& own, std::vector<Miss> misses, Staging* room) {
  Counters counters{};
  store_.read_ahead({});  // Now that the ids are known, a guess would only take the disk's time.
  if (misses.empty()) return counters;
  for (const Miss& miss : misses) counters.misses += miss.choices;
  if (view_.misses == Misses::kCallback && !own.call.dy) {
    own.evaluation.set_route(ids_of(misses), Route::kCallback);
    counters.cpu_experts = misses.size();
    return counters;
  }
  std::vector<Miss> uploaded = room ? room->claim(own.routing.layer, misses) : std::vector<Miss>{};
  const size_t on_cpu = put_cpu_share_first(own, misses, room ? room->uploads_under_way() : 0);
  const std::span<const Miss> for_cpu = std::span(misses).first(on_cpu), to_upload = std::span(misses).subspan(on_cpu);
  uploaded.insert(uploaded.end(), to_upload.begin(), to_upload.end());
  const auto upload = [&] {
    own.evaluation.set_route(ids_of(for_cpu), Route::kCpu);
    if (uploaded.empty()) return;
    std::unique_lock<std::mutex> lock;
    if (!room) lock = std::unique_lock(uploader_.staging().mutex);
    uploader_.run(room ? *room : uploader_.staging(), to_upload, own.evaluation, own.compute);
    own.evaluation.set_route(ids_of(uploaded), Route::kUpload);
  };
  on_cpu ? run_on_cpu(own, for_cpu, upload) : upload();
  counters.cpu_experts = on_cpu, counters.uploads = to_upload.size();
  return counters;
}

// Returns how many misses go to the CPU workers.
size_t HostedCalls::put_cpu_share_first(const Underway& own, std::span<Miss> misses, int uploads_under_way) {
  const Call& call = own.call;
  if (!backend_.is_gpu() && call.dy) return misses.size();
  if (misses.empty() || call.dy || view_.misses == Misses::kUpload) return 0;
  if (view_.misses == Misses::kCpu) return misses.size();
  if (!sums_like_the_cpu(view_.shape, own.kind, call.tokens)) return 0;
  const std::span<Miss> in_ram(misses.begin(), std::ranges::partition_point(misses, is_in_ram));
  if (in_ram.empty()) return 0;
  const Balance::Terms terms{.record_bytes = double(own.kind.record_bytes()),
                             .row_bytes = double(view_.shape.padded_hidden() * sizeof(float)),
                             .pcie_seconds_per_byte = uploader_.seconds_per_byte(),
                             .uploads_under_way = uploads_under_way + int(misses.size() - in_ram.size()),
                             .most_choices = most_exchanged_choices(view_.shape)};
  std::lock_guard lock(sharing_mutex_);
  const uint64_t reply = atomic::load(view_.board->mailbox[kHostedMailbox].reply);
  if (std::exchange(last_reply_, reply) != reply) balance_.learn(std::chrono::nanoseconds(reply >> 32));
  return balance_.divide(in_ram, terms);
}

// The uploads are queued `meanwhile`, and cross PCIe while the workers run.
void HostedCalls::run_on_cpu(const Underway& own, std::span<const Miss> misses,
                             const std::function<void()>& meanwhile) {
  std::vector<Task> tasks = own.evaluation.prepare_cpu(ids_of(misses), own.routing.ids);
  if (is_in_ram(misses.back())) {  // Records in RAM need no staging to reach the workers.
    for (size_t i = 0; i < tasks.size(); ++i) tasks[i].point_at(own.kind, address(misses[i].place));
    return own.evaluation.start_on_cpu(tasks, meanwhile);
  }
  meanwhile();
  std::lock_guard lock(uploader_.staging().mutex);  // Its banks give the size of a wave.
  uploader_.in_waves(uploader_.staging(), misses, [&](std::span<const Miss> wave, Uploader::Loans loans) {
    const std::span<Task> own_tasks(&tasks[wave.data() - misses.data()], wave.size());
    for (size_t i = 0; i < wave.size(); ++i) own_tasks[i].point_at(own.kind, loans[i]->record());
    own.evaluation.on_cpu(own_tasks, [] {});
  });
}

// Prefetches a layer's experts from disk by rising id, which is the order in which its call will take them.
void HostedCalls::read_ahead(int layer) {
  if (layer >= view_.layers) return;
  const int first = layer * view_.shape.experts;
  const Ledger::Reader places(ledger_, first, view_.shape.experts);
  std::vector<int> on_disk;
  for (int id = 0; id < layers_.kinds[layer].experts; ++id) {
    if (places[id] == kOnDisk) on_disk.push_back(first + id);
  }
  store_.read_ahead(on_disk);
}

void HostedCalls::run_ahead(Staging& room, int layer) {
  const size_t uploads = uploader_.run_ahead(room, layer);
  std::lock_guard lock(totals_mutex_);
  totals_.uploads += uploads;
}

void HostedCalls::collect() {
  std::lock_guard lock(totals_mutex_);
  for (const CallRouting& routing : readback_.take_arrived()) account(routing, {});
}

// The caller holds the totals' mutex.
void HostedCalls::account(const CallRouting& routing, const Counters& of_misses) {
  const size_t choices = log_.add(routing.layer, layers_.kinds[routing.layer].experts, routing.top_k, routing.ids,
                                  routing.weights, routing.captured_calls);
  totals_.hits += choices - of_misses.misses, totals_.misses += of_misses.misses;
  totals_.cpu_experts += of_misses.cpu_experts, totals_.uploads += of_misses.uploads;
}

HostedCalls::Totals HostedCalls::totals() {
  collect();
  std::lock_guard lock(totals_mutex_);
  return totals_;
}

bool HostedCalls::drained() {
  std::vector<std::shared_ptr<Event>> events;
  const auto add = [&](Staging& staging) {
    std::lock_guard lock(staging.mutex);
    std::ranges::copy(uploader_.last_uses(staging), std::back_inserter(events));
  };
  add(uploader_.staging());
  if (std::lock_guard lock(prompts_mutex_); !prompts_.empty()) {
    for (const auto& [id, prompt] : prompts_) add(prompt->staging);
  }
  if (std::lock_guard lock(sharing_mutex_); combined_) events.push_back(combined_);
  const auto over = [](const std::shared_ptr<Event>& event) { return event->done(); };
  return poll_until(view_.timeout(), [&] { return std::ranges::all_of(events, over) && readback_.idle(); });
}

}  // namespace jmo
