// The hosted handler, for prompts, gradients and unpinned memory. The host gives the device each expert's address, and
// the device sorts the choices. So the host needs the ids only to choose the routes of misses.
#pragma once

#include <map>
#include <mutex>
#include <vector>

#include "pool/balance.h"
#include "pool/readback.h"
#include "pool/uploader.h"
#include "protocol/routing_log.h"

namespace jmo {

class HostedCalls {
 public:
  HostedCalls(Backend& backend, const View& view, const Layers& layers, Ledger& ledger, Store& store, RoutingLog& log,
              Workers& workers);

  void add_staging(char* slot) { uploader_.add_staging(slot); }
  // See Pool::begin_prompt. If one of these three throws, the pool must fail.
  int64_t begin_prompt(std::vector<const void*> layer_operands, std::span<char* const> slots);
  void end_prompt(int64_t id);
  void run(const Call& call);
  // Whether every upload, and every kernel that uses staging or pinned memory or waits for the workers, is over.
  bool drained();

  // Logs and counts the calls that did not wait for their ids, and have run since. It never waits.
  void collect();
  struct Totals : Counters {
    uint64_t calls, routing_waits;
  };
  Totals totals();
  const Traffic& traffic() const { return uploader_.traffic(); }

 private:
  struct Prompt {
    std::vector<const void*> layer_operands;
    Staging staging;      // It has no banks unless the prompt has room.
    bool broken = false;  // A call threw, so the device may still be using the staging with no event to wait for.
  };

  // What one call's steps share.
  struct Underway {
    const Call& call;
    const CallRouting& routing;
    const Kind& kind;
    Evaluation& evaluation;
    Stream& compute;
  };

  std::pair<std::shared_ptr<Prompt>, int> find_prompt(const Call& call);
  Counters serve(const Underway& own, std::vector<Miss> misses, Staging* room);
  size_t put_cpu_share_first(const Underway& own, std::span<Miss> misses, int uploads_under_way);
  void run_on_cpu(const Underway& own, std::span<const Miss> misses, const std::function<void()>& meanwhile);
  void read_ahead(int layer);
  void run_ahead(Staging& room, int layer);
  void account(const CallRouting& routing, const Counters& of_misses);

  Backend& backend_;
  const View& view_;
  const Layers& layers_;
  Ledger& ledger_;
  Store& store_;
  RoutingLog& log_;
  Workers& workers_;
  Readback readback_;
  Uploader uploader_;

  std::mutex prompts_mutex_;
  std::map<int64_t, std::shared_ptr<Prompt>> prompts_;
  int64_t last_prompt_ = 0;

  std::mutex sharing_mutex_;
  Balance balance_;
  uint64_t last_reply_ = 0;          // of the workers, that the balance has learnt from
  std::shared_ptr<Event> combined_;  // the end of the last call that they had a part in

  std::mutex totals_mutex_;  // It also keeps calls in order on their way to the log.
  Totals totals_{};
};

}  // namespace jmo
