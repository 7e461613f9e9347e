#include "pool/readback.h"

#include <algorithm>
#include <utility>

#include "store/memory.h"
#include "workers/workers.h"

namespace jmo {
namespace {

constexpr size_t kPinnedBytes = 8 << 20;

RoutingCopy lay_out(char* start, int choices) {
  int32_t* const ids = reinterpret_cast<int32_t*>(start + sizeof(uint64_t));
  return {reinterpret_cast<uint64_t*>(start), ids, reinterpret_cast<float*>(ids + choices)};
}

CallRouting unpack(const Readback::Pending& pending) {
  const auto [captured_calls, ids, weights] = lay_out(pending.memory.get(), pending.choices);
  return {.layer = pending.layer,
          .top_k = pending.top_k,
          .ids = {ids, ids + pending.choices},
          .weights = {weights, weights + pending.choices},
          .captured_calls = *captured_calls};
}

}  // namespace

CallRouting Readback::read(const Call& call, Stream& compute) {
  const auto routing = std::make_shared<CallRouting>(CallRouting{.top_k = call.top_k});
  const auto copy = [&](auto& to, const void* from, size_t count) {
    to.resize(count);
    if (count) compute.copy(to.data(), from, count * sizeof to[0]);
  };
  await_device(*compute.record());  // A copy to pageable memory would wait too, but with no limit.
  compute.copy(&routing->layer, call.layer, sizeof routing->layer);
  copy(routing->ids, call.ids, call.choices());
  copy(routing->weights, call.weights, call.choices());
  await_copies(compute, view_.timeout(), "reading a call's routing", routing);
  return std::move(*routing);
}

std::shared_ptr<Readback::Pending> Readback::reserve(const Call& call, int layer) {
  std::lock_guard lock(mutex_);
  if (!pages_) pages_ = map_pages(kPinnedBytes), pin_ = backend_.pin(pages_.get(), kPinnedBytes);
  if (pages_.use_count() == 1) used_ = 0;
  const size_t bytes = round_up(sizeof(uint64_t) + call.choices() * (sizeof(int32_t) + sizeof(float)), 128);
  if (!pin_ || used_ + bytes > kPinnedBytes) return nullptr;
  const size_t start = std::exchange(used_, used_ + bytes);
  return std::make_shared<Pending>(Pending{layer, call.top_k, call.choices(), Memory(pages_, pages_.get() + start),
                                           lay_out(pin_.get() + start, call.choices())});
}

void Readback::expect(const std::shared_ptr<Pending>& pending, std::shared_ptr<Event> written, bool awaited) {
  std::lock_guard lock(mutex_);
  pending->written = std::move(written), pending->awaited = awaited;
  expected_.push_back(pending);
}

CallRouting Readback::await(const Pending& pending) {
  await_device(*pending.written);
  return unpack(pending);
}

std::vector<CallRouting> Readback::take_arrived() {
  std::lock_guard lock(mutex_);
  std::vector<CallRouting> arrived;
  for (; !expected_.empty() && expected_.front()->written->done(); expected_.pop_front()) {
    const Pending& pending = *expected_.front();
    if (!pending.awaited && pending.written->failure().empty()) arrived.push_back(unpack(pending));
  }
  return arrived;
}

bool Readback::idle() {
  std::lock_guard lock(mutex_);
  return std::ranges::all_of(expected_, [](const auto& pending) { return pending->written->done(); });
}

// It spins for up to a second before it sleeps, since the device runs out of work soon after the event.
void Readback::await_device(Event& event) {
  constexpr Seconds kEagerly(1);
  bool with_workers = false;  // That wait has the Overseer's limit, which counts only time without progress.
  const auto is_over = [&] {
    with_workers |= !workers_.idle() && atomic::load(view_.board->status) == kHealthy;
    return event.done();
  };
  while (!poll_until(view_.timeout(), is_over, kEagerly)) {
    if (!std::exchange(with_workers, false))
      throw Error("the device's work before a call did not finish in ", view_.timeout().count(), " s");
  }
  if (const std::string failure = event.failure(); !failure.empty())
    throw Error("the device's work before a call failed: ", failure);
  if (atomic::load(view_.board->status) > kClosed) throw Error("an earlier call failed");
}

}  // namespace jmo
