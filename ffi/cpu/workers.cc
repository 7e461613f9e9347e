#include "cpu/workers.h"

#include <pthread.h>

#include <algorithm>

#include "cpu/tiers.h"

namespace jmo {
namespace {

// Long enough to bridge the gap between two calls of a decode loop.
constexpr uint64_t kRemoteSpinNs = 20'000'000, kLocalSpinNs = 2'000'000;
// Between two looks for work. A paused thread leaves more of a core to the hyperthread beside it, which may be Python.
constexpr int kIdlePauses = 8;

void relax() {
#ifdef __x86_64__
  __builtin_ia32_pause();
#else
  asm volatile("yield");
#endif
}

// Memory that the board owns.
Floats borrowed(float* start) { return Floats(Floats(), start); }

}  // namespace

Workers::Workers(const View& view, const Kernels& kernels, int threads, bool remote)
    : view_(view), kernels_(kernels), count_(threads), spin_ns_(remote ? kRemoteSpinNs : kLocalSpinNs) {
  for (int lane = 0; lane < kMailboxes; ++lane) {
    const auto work = std::make_shared<ExpertWork>(view.shape);
    work->x = {borrowed(view.mail_x(lane)), view.shape.padded_hidden()}, work->y = borrowed(view.mail_y(lane));
    work->hidden = {DType::kFloat32, kMaxChoices, view.shape.padded_width()};
    desks_[lane].work = work;
  }
  for (int i = remote ? 0 : 1; i < threads; ++i) threads_.emplace_back([this, i] { serve(i == 0); });
}

Workers::~Workers() {
  {
    std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  woken_.notify_all();
  for (std::thread& thread : threads_) thread.join();
}

void Workers::watch_mailboxes() {
  std::lock_guard lock(mutex_);
  watching_ = true;
  woken_.notify_all();
}

void Workers::expect_mail() {
  // Pairs with sleep(): either it sees this time, or this sees it among the sleepers.
  awake_until_ns_ = now_ns() + spin_ns_;
  if (sleepers_ == 0) return;
  std::lock_guard lock(mutex_);
  woken_.notify_all();
}

void Workers::run(std::shared_ptr<Work> work) {
  std::lock_guard lock(caller_mutex_);
  Desk& desk = desks_[kCallerDesk];
  const double limit = view_.timeout().count();
  if (desk.busy) throw Error("the CPU workers made no progress in ", limit, " s");
  desk.work = std::move(work), desk.busy = true, desk.failed = false;
  open_next_phase(kCallerDesk);
  expect_mail();
  Patience patience(view_.timeout_ns, now_ns());
  for (int last = -1, spins = 0; desk.busy;) {
    if (help()) last = -1;
    if ((spins = (spins + 1) % 256)) continue;
    std::this_thread::yield();
    if (const int left = desk.unfinished; left != last) last = left, patience.renew();
    if (patience.over(now_ns())) throw Error("the CPU workers made no progress in ", limit, " s");
  }
  desk.work.reset();
  if (desk.failed) throw Error("a CPU worker failed: ", failure());
}

bool Workers::help() {
  for (int desk = 0; desk <= kCallerDesk; ++desk) {
    if (take_piece(desk) || (desk < kMailboxes && watching_ && collect_mail(desk))) return true;
  }
  relax();
  return false;
}

bool Workers::idle() const {
  return std::none_of(std::begin(desks_), std::end(desks_), [](const Desk& desk) { return desk.busy.load(); });
}

std::string Workers::failure() {
  std::lock_guard lock(mutex_);
  return failure_;
}

bool Workers::needed() const {
  return now_ns() < awake_until_ns_ || (!idle() && atomic::load(view_.board->status) == kHealthy);
}

void Workers::serve(bool sentinel) {
#ifdef __linux__
  pthread_setname_np(pthread_self(), "moe-worker");
#endif
  for (unsigned spins = 0; !stopping_;) {
    if (help()) continue;
    for (int i = 0; i < kIdlePauses; ++i) relax();
    if (++spins % 32) continue;
    if (needed()) {
      std::this_thread::yield();  // Gives way when there are more threads than cores.
    } else {
      sleep(sentinel);
    }
  }
}

// One worker naps instead, for longer the quieter it has been, and wakes the rest when it finds mail.
void Workers::sleep(bool sentinel) {
  std::unique_lock lock(mutex_);
  ++sleepers_;
  const auto has_mail = [&] {
    for (int lane = 0; lane < kMailboxes; ++lane) {
      if (atomic::load(view_.board->request[lane]) != desks_[lane].ticket) return true;
    }
    return false;
  };
  while (!stopping_ && !needed() && !(sentinel && has_mail())) {
    if (sentinel && watching_) {
      const uint64_t nap = std::clamp<uint64_t>((now_ns() - awake_until_ns_) / 64, 100'000, 4'000'000);
      woken_.wait_for(lock, std::chrono::nanoseconds(nap));
    } else {
      woken_.wait(lock);
    }
  }
  --sleepers_;
}

bool Workers::collect_mail(int lane) {
  Desk& desk = desks_[lane];
  // In this order, so that a request that is older than the desk's ticket is never taken for a new one.
  uint32_t collected = desk.ticket;
  const uint32_t ticket = atomic::load(view_.board->request[lane]);  // Pairs with the fence in post_to_mailbox.
  if (ticket == collected || !desk.ticket.compare_exchange_strong(collected, ticket)) return false;
  const Mailbox& mailbox = view_.board->mailbox[lane];
  auto& work = static_cast<ExpertWork&>(*desk.work);
  desk.busy = true, desk.started_ns = now_ns();
  work.top_k = mailbox.top_k;
  work.tasks.assign(mailbox.task, mailbox.task + mailbox.tasks);
  work.order.assign(mailbox.order, mailbox.order + mailbox.choices);
  open_next_phase(lane);
  expect_mail();
  return true;
}

bool Workers::take_piece(int index) {
  Desk& desk = desks_[index];
  if (desk.unclaimed <= 0) return false;
  const int left = desk.unclaimed--;  // Pairs with the store in open_next_phase.
  if (left <= 0) return false;
  const int piece = desk.pieces - left;
  try {
    const ExactMode exact;
    desk.work->run(kernels_, piece);
  } catch (const std::exception& error) {
    std::lock_guard lock(mutex_);
    failure_ = error.what(), desk.failed = true;
  }
  if (index != kCallerDesk && piece % 16 == 0) atomic::add(view_.board->mailbox[index].progress, uint64_t{1});
  if (--desk.unfinished == 0) open_next_phase(index);
  return true;
}

void Workers::open_next_phase(int index) {
  Desk& desk = desks_[index];
  if (const int pieces = desk.pieces = desk.work->next_phase(count_)) {
    desk.unfinished = pieces;
    desk.unclaimed = pieces;
    return;
  }
  const uint64_t now = now_ns();
  awake_until_ns_ = now + spin_ns_;
  const uint64_t reply =
      std::min<uint64_t>(now - desk.started_ns, UINT32_MAX) << 32 | uint32_t(desk.ticket + desk.failed);
  desk.busy = false;
  // Every worker's writes came before its decrement of `unfinished`, and so before this. Pairs with await_reply.
  if (index != kCallerDesk) atomic::store(view_.board->mailbox[index].reply, reply);
}

}  // namespace jmo
