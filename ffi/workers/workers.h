// The native CPU workers. They answer the mailboxes, and compute for any thread that calls run().
//
// They make no CUDA call and take no GIL, so a kernel may wait for them.
#pragma once

#include <atomic>
#include <condition_variable>
#include <functional>
#include <mutex>
#include <optional>
#include <shared_mutex>
#include <string>
#include <thread>

#include "base/error.h"
#include "protocol/protocol.h"
#include "workers/mail_work.h"

namespace jmo {

// A request from a kernel for something other than experts, such as n-gram rows. One worker, the sentinel, polls for
// errands and runs them, so the others may sleep.
class Errand {
 public:
  virtual bool is_asked() const = 0;
  virtual void run() = 0;
  virtual void reply(bool failed) = 0;  // after `run`, which has failed if it threw

 protected:
  ~Errand() = default;
};

class Workers {
 public:
  // `remote` says that mail comes from a GPU, which cannot wake a thread or lend a hand. Otherwise the calling thread
  // is one of `threads`.
  Workers(const Kernels& kernels, int threads, bool remote, Seconds timeout);
  ~Workers();

  int count() const { return count_; }
  const Kernels& kernels() const { return kernels_; }

  // Starts to answer one pool's mail. The pool's board, and what `fetch` uses, must outlive the workers.
  void watch_mailboxes(const View& view, const Fetch& fetch = nullptr);
  bool watching() const { return watching_; }
  // Replaces the errands. Once it returns, none of the old ones is running.
  void watch_errands(std::vector<Errand*> errands);
  // Keeps the workers spinning for a short while.
  void expect_mail();
  // Computes `work` on the calling thread and the workers, and runs `meanwhile` once the workers have started. It
  // throws if they stall or if `meanwhile` throws, and then keeps the work alive, since they may still be using it.
  void run(std::shared_ptr<Work> work, const std::function<void()>& meanwhile = [] {});
  // Starts `work` and returns its ticket, which the reply in kHostedMailbox will bear. It needs watch_mailboxes(), and
  // the last reply to have been read.
  uint32_t post(std::shared_ptr<Work> work);
  // Takes one piece of any work, or else pauses. Returns whether it found one.
  bool help();
  // Continues the captured calls' work that was paused for a read from disk. `help` also does this.
  void resume();
  bool idle() const;
  std::string failure();

  // A duty is something that a kernel may wait for. Each mailbox is one, and the errands are the last.
  static constexpr int kDuties = kHostedMailbox + 2;
  // A count that rises as the workers get on, or nothing if they owe no reply.
  std::optional<uint64_t> progress_on(int duty);
  bool awaits_disk(int duty) const { return duty < kMailboxes && jobs_[duty].awaits_disk; }

 private:
  // A thread claims a piece before it looks at the work, and the work stays until every claimed piece is finished.
  // So a thread that wakes late joins whatever is current, and nothing of an old job can land in a new one.
  struct Job {
    alignas(128) std::atomic<int> unclaimed = 0;
    std::atomic<bool> paused = false;  // Whoever clears it asks the work for its next phase.
    alignas(128) std::atomic<int> unfinished = 0;
    alignas(128) std::atomic<uint64_t> progress = 0;
    alignas(128) std::atomic<bool> busy = false;
    std::atomic<bool> failed = false, awaits_disk = false;
    std::atomic<uint32_t> ticket = 0;  // of the last mail collected
    int pieces = 0;
    uint64_t started_ns = 0;
    std::shared_ptr<Work> work;
  };

  bool needed() const;
  Errand* asked_errand() const;
  bool run_errand();
  void serve(bool sentinel);
  void sleep(bool sentinel);
  bool collect_mail(int lane);
  bool take_piece(int job);
  void open_next_phase(int job);
  void note_failure(Job& job, const std::exception& error);

  static constexpr int kCallerJob = kHostedMailbox + 1;  // The others have the number of their mailbox.

  View view_{};  // Read only once `watching_` is set.
  const Seconds timeout_;
  const Kernels& kernels_;
  const int count_;
  const uint64_t spin_ns_;
  Job jobs_[kCallerJob + 1];
  std::mutex caller_mutex_;
  alignas(128) std::atomic<uint64_t> awake_until_ns_ = 0;
  std::atomic<int> sleepers_ = 0;
  alignas(128) std::atomic<bool> watching_ = false;
  std::atomic<bool> stopping_ = false;
  // The sentinel takes this and `mutex_` in either order. That is safe because the only exclusive user, watch_errands,
  // takes both at once.
  std::shared_mutex errands_mutex_;  // Held shared while an errand runs.
  std::vector<Errand*> errands_;
  std::atomic<bool> has_errands_ = false;
  std::atomic<uint64_t> errands_run_ = 0;
  std::mutex mutex_;
  std::condition_variable woken_;
  std::string failure_;
  std::vector<std::thread> threads_;
};

}  // namespace jmo
