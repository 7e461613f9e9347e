#include "workers/overseer.h"

#include <algorithm>

namespace jmo {

Overseer::Overseer(const View& view, Workers& workers)
    : board_(*view.board), gate_(view.gate.on_host), timeout_ns_(view.timeout_ns), workers_(workers), thread_([this] {
        watch();
      }) {}

Overseer::~Overseer() {
  {
    std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  stopped_.notify_one();
  thread_.join();
  if (gate_) atomic::store(*gate_, 0u);
}

void Overseer::watch() {
  const std::chrono::nanoseconds interval(std::clamp<uint64_t>(timeout_ns_ / 16, 100'000, 20'000'000));
  std::vector timers(Workers::kDuties, StallTimer(timeout_ns_, now_ns()));
  std::vector<std::optional<uint64_t>> seen(Workers::kDuties);
  std::unique_lock lock(mutex_);
  while (!stopped_.wait_for(lock, interval, [&] { return stopping_; })) {
    const bool closed = gate_ && atomic::load(*gate_);  // First, so that the request behind it is seen below.
    bool owed = false;
    for (int duty = 0; duty < Workers::kDuties; ++duty) {
      const std::optional<uint64_t> progress = workers_.progress_on(duty);
      const bool over = timers[duty].over(now_ns());
      if (!progress || progress != seen[duty]) {
        timers[duty].renew();
      } else if (over && atomic::load(board_.status) <= kClosed) {
        // Pairs with await_host.
        atomic::store<uint32_t>(board_.status, workers_.awaits_disk(duty) ? kReadStalled : kWorkersStalled);
      }
      seen[duty] = progress, owed |= progress.has_value();
    }
    if (closed && (!owed || atomic::load(board_.status) > kClosed)) atomic::store(*gate_, 0u);
  }
}

}  // namespace jmo
