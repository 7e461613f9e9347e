#include "workers/mail_work.h"

namespace jmo {
namespace {

// Memory that the board owns.
Floats borrowed(float* start) { return Floats(Floats(), start); }

}  // namespace

MailWork::MailWork(const View& view, int lane, Fetch fetch)
    : ExpertWork(view.shape), board_(*view.board), mailbox_(board_.mailbox[lane]), fetch_(std::move(fetch)) {
  x = {borrowed(view.mail_x(lane)), view.shape.padded_hidden()};
  y = borrowed(view.mail_y(lane));
  hidden = {DType::kFloat32, kMaxChoices, view.shape.padded_width()};
}

void MailWork::collect() {
  top_k = mailbox_.top_k;
  order.assign(mailbox_.order, mailbox_.order + mailbox_.choices);
  tasks.clear(), awaited_.clear();
  // From the last, so that the router's first choices, which the policy is likeliest to want, are read first.
  for (int i = mailbox_.tasks - 1; i >= 0; --i) {
    const Task& task = mailbox_.task[i];
    task.part[kGate] ? tasks.push_back(task) : awaited_.push_back({task, mailbox_.expert[i], nullptr});
  }
}

int MailWork::next_phase(int threads) {
  start_reads();
  if (const int pieces = ExpertWork::next_phase(threads)) return pieces;
  tasks.clear(), in_use_.clear();
  if (awaited_.empty()) return 0;
  if (atomic::load(board_.status) > kClosed) throw Error("the pool failed during a read from disk");
  take_arrived();
  return tasks.empty() ? kNotYet : ExpertWork::next_phase(threads);
}

// A call may name more experts than the cache has records for. Those that got one are computed and release it, and the
// rest get theirs on a later try.
void MailWork::start_reads() {
  for (Awaited& own : awaited_) {
    if (!own.hold && !(own.hold = fetch_(own.expert))) return;
  }
}

void MailWork::take_arrived() {
  std::erase_if(awaited_, [&](Awaited& own) {
    if (!own.hold || !own.hold->over) return false;
    if (!own.hold->failure.empty()) throw Error("", own.hold->failure);
    own.task.point_at(*own.hold->kind, own.hold->record);
    tasks.push_back(own.task), in_use_.push_back(std::move(own.hold));
    return true;
  });
}

}  // namespace jmo
