#include "workers/workers.h"

#include <pthread.h>

#include <algorithm>

#include "base/exact_mode.h"

namespace jmo {
namespace {

// Long enough to bridge the gap between two calls of a decode loop.
constexpr uint64_t kRemoteSpinNs = 20'000'000, kLocalSpinNs = 2'000'000;
constexpr uint64_t kErrandSpinNs = 100'000'000;  // An errand comes once in a step.
// Between two looks for work. A paused thread leaves more of a core to the hyperthread beside it, which may be Python.
constexpr int kIdlePauses = 8;

void relax() {
#ifdef __x86_64__
  __builtin_ia32_pause();
#else
  asm volatile("yield");
#endif
}

}  // namespace

Workers::Workers(const Kernels& kernels, int threads, bool remote, Seconds timeout)
    : timeout_(timeout), kernels_(kernels), count_(threads), spin_ns_(remote ? kRemoteSpinNs : kLocalSpinNs) {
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

void Workers::watch_mailboxes(const View& view, const Fetch& fetch) {
  view_ = view;
  for (int lane = 0; lane < kMailboxes; ++lane) jobs_[lane].work = std::make_shared<MailWork>(view, lane, fetch);
  std::lock_guard lock(mutex_);
  watching_ = true;  // Publishes the view and the jobs to help(), needed() and sleep().
  woken_.notify_all();
}

void Workers::watch_errands(std::vector<Errand*> errands) {
  const std::scoped_lock lock(mutex_, errands_mutex_);
  errands_ = std::move(errands);
  has_errands_ = !errands_.empty();
  woken_.notify_all();
}

Errand* Workers::asked_errand() const {
  const auto found = std::ranges::find_if(errands_, &Errand::is_asked);
  return found == errands_.end() ? nullptr : *found;
}

bool Workers::run_errand() {
  if (!has_errands_) return false;
  const std::shared_lock lock(errands_mutex_);
  Errand* const errand = asked_errand();
  if (!errand) return false;
  bool failed = false;
  try {
    errand->run();
  } catch (const std::exception& error) {
    const std::lock_guard failure_lock(mutex_);
    failure_ = error.what(), failed = true;
  }
  errand->reply(failed);
  ++errands_run_;
  return true;
}

void Workers::expect_mail() {
  // Pairs with sleep(): either it sees this time, or this sees it among the sleepers.
  awake_until_ns_ = now_ns() + spin_ns_;
  if (sleepers_ == 0) return;
  std::lock_guard lock(mutex_);
  woken_.notify_all();
}

void Workers::run(std::shared_ptr<Work> work, const std::function<void()>& meanwhile) {
  std::lock_guard lock(caller_mutex_);
  Job& job = jobs_[kCallerJob];
  const double limit = timeout_.count();
  if (job.busy) throw Error("the CPU workers made no progress in ", limit, " s");
  job.work = std::move(work), job.busy = true, job.failed = false;
  open_next_phase(kCallerJob);
  expect_mail();
  meanwhile();
  StallTimer timer(limit * 1e9, now_ns());
  for (int last = -1, spins = 0; job.busy;) {
    if (help()) last = -1;
    if ((spins = (spins + 1) % 256)) continue;
    std::this_thread::yield();
    if (const int left = job.unfinished; left != last) last = left, timer.renew();
    if (timer.over(now_ns())) throw Error("the CPU workers made no progress in ", limit, " s");
  }
  job.work.reset();
  if (job.failed) throw Error("a CPU worker failed: ", failure());
}

uint32_t Workers::post(std::shared_ptr<Work> work) {
  Job& job = jobs_[kHostedMailbox];
  if (job.busy.exchange(true)) throw Error("the CPU workers made no progress in ", timeout_.count(), " s");
  const uint32_t ticket = job.ticket += 2;  // The number after it would mean a failure.
  job.work = std::move(work), job.started_ns = now_ns();
  open_next_phase(kHostedMailbox);
  expect_mail();
  return ticket;
}

bool Workers::help() {
  for (int job = 0; job <= kCallerJob; ++job) {
    if (take_piece(job) || (job < kMailboxes && watching_ && collect_mail(job))) return true;
  }
  resume();
  relax();
  return false;
}

void Workers::resume() {
  for (int lane = 0; lane < kMailboxes; ++lane) {
    // Pairs with the store in open_next_phase.
    if (jobs_[lane].paused && jobs_[lane].paused.exchange(false)) open_next_phase(lane);
  }
}

bool Workers::idle() const {
  return std::none_of(std::begin(jobs_), std::end(jobs_), [](const Job& job) { return job.busy.load(); });
}

std::string Workers::failure() {
  std::lock_guard lock(mutex_);
  return failure_;
}

std::optional<uint64_t> Workers::progress_on(int duty) {
  if (duty > kHostedMailbox) {
    const std::shared_lock lock(errands_mutex_);
    return asked_errand() ? std::optional(errands_run_.load()) : std::nullopt;
  }
  const bool owed = duty == kHostedMailbox ? jobs_[duty].busy.load() : watching_ && !is_answered(*view_.board, duty);
  return owed ? std::optional(jobs_[duty].progress.load()) : std::nullopt;
}

bool Workers::needed() const {
  if (now_ns() < awake_until_ns_) return true;
  return !idle() && (!watching_ || atomic::load(view_.board->status) == kHealthy);
}

void Workers::serve(bool sentinel) {
#ifdef __linux__
  pthread_setname_np(pthread_self(), "moe-worker");
#endif
  uint64_t errands_until_ns = 0;
  for (unsigned spins = 0; !stopping_;) {
    if (help()) continue;
    if (sentinel && run_errand()) errands_until_ns = now_ns() + kErrandSpinNs;
    for (int i = 0; i < kIdlePauses; ++i) relax();
    if (++spins % 32) continue;
    if (needed() || now_ns() < errands_until_ns) {
      std::this_thread::yield();  // Gives way when there are more threads than cores.
    } else {
      sleep(sentinel);
    }
  }
}

// A GPU cannot wake a thread, so the sentinel only naps, for longer the quieter it has been. When it finds mail, it
// wakes the others.
void Workers::sleep(bool sentinel) {
  std::unique_lock lock(mutex_);
  ++sleepers_;
  const auto has_mail = [&] {
    for (int lane = 0; watching_ && lane < kMailboxes; ++lane) {
      if (atomic::load(view_.board->request[lane]) != jobs_[lane].ticket) return true;
    }
    const std::shared_lock errands_lock(errands_mutex_);
    return asked_errand() != nullptr;
  };
  while (!stopping_ && !needed() && !(sentinel && has_mail())) {
    if (sentinel && (watching_ || has_errands_)) {
      const uint64_t nap = std::clamp<uint64_t>((now_ns() - awake_until_ns_) / 64, 100'000, 4'000'000);
      woken_.wait_for(lock, std::chrono::nanoseconds(nap));
    } else {
      woken_.wait(lock);
    }
  }
  --sleepers_;
}

bool Workers::collect_mail(int lane) {
  Job& job = jobs_[lane];
  // In this order, so that a request that is older than the job's ticket is never taken for a new one.
  uint32_t collected = job.ticket;
  const uint32_t ticket = atomic::load(view_.board->request[lane]);  // Pairs with the fence in post_to_mailbox.
  if (ticket == collected || !job.ticket.compare_exchange_strong(collected, ticket)) return false;
  job.busy = true, job.started_ns = now_ns();
  static_cast<MailWork&>(*job.work).collect();
  open_next_phase(lane);
  expect_mail();
  return true;
}

bool Workers::take_piece(int index) {
  Job& job = jobs_[index];
  if (job.unclaimed <= 0) return false;
  const int left = job.unclaimed--;  // Pairs with the store in open_next_phase.
  if (left <= 0) return false;
  const int piece = job.pieces - left;
  try {
    const ExactMode exact;
    job.work->run(kernels_, piece);
  } catch (const std::exception& error) {
    note_failure(job, error);
  }
  // A decode step's pieces are too brief to be counted one by one.
  if (index == kHostedMailbox || (index != kCallerJob && piece % 16 == 0)) ++job.progress;
  if (--job.unfinished == 0) open_next_phase(index);
  return true;
}

void Workers::open_next_phase(int index) {
  Job& job = jobs_[index];
  int pieces = 0;
  try {
    pieces = job.pieces = job.work->next_phase(count_);
  } catch (const std::exception& error) {
    note_failure(job, error);
  }
  const bool awaits_disk = pieces == Work::kNotYet;
  if (job.awaits_disk != awaits_disk) job.awaits_disk = awaits_disk;
  if (awaits_disk) return job.paused.store(true);
  if (pieces) {
    job.unfinished = pieces;
    job.unclaimed = pieces;
    return;
  }
  const uint64_t now = now_ns();
  awake_until_ns_ = now + spin_ns_;
  const uint64_t reply = std::min<uint64_t>(now - job.started_ns, UINT32_MAX) << 32 | uint32_t(job.ticket + job.failed);
  if (index == kHostedMailbox) job.work.reset();
  job.busy = false;
  // Every worker's writes came before its decrement of `unfinished`, and so before this. Pairs with look_for_reply.
  if (index != kCallerJob) atomic::store(view_.board->mailbox[index].reply, reply);
}

// The first cause stands.
void Workers::note_failure(Job& job, const std::exception& error) {
  std::lock_guard lock(mutex_);
  if (failure_.empty()) failure_ = error.what();
  job.failed = true;
}

}  // namespace jmo
