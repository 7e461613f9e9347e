#include "cuda/cpu_share.h"

#include <numeric>

namespace jmo {

std::vector<Task> CpuShare::prepare(std::span<const int> experts, std::span<const int32_t> ids,
                                    std::span<const uint32_t> counts) {
  std::vector<Task> tasks;
  std::vector<int> next(counts.size(), -1);
  uint32_t total = 0;
  for (const int id : experts) {
    tasks.push_back({{}, total, counts[id]});
    next[id] = total, total += counts[id];
  }
  choices_.resize(total);
  for (size_t c = 0; c < ids.size(); ++c) {
    if (const unsigned id = ids[c]; id < next.size() && next[id] >= 0) choices_[next[id]++] = c;
  }
  if (const size_t most = most_exchanged_choices(view_.shape); total <= most)
    exchange_ = exchanges_.take(most * (row_ * sizeof(float) + sizeof(uint32_t)));
  exchange_ ? send_by_exchange() : send_by_copy();
  return tasks;
}

// The exchange has one row for each choice, so the workers see each choice as a token with one expert. They write its
// result over its x, which is safe since the down projection does not read x.
void CpuShare::send_by_exchange() {
  std::ranges::copy(choices_, exchanged_choices(exchange_->pages));
  launch_gather_rows(view_.shape, call_, exchanged_choices(exchange_->pin), choices_.size(),
                     exchanged_rows(exchange_->pin));
  work_ = std::make_shared<ExpertWork>(view_.shape);
  work_->order.resize(choices_.size());
  std::iota(work_->order.begin(), work_->order.end(), 0);
  work_->y = Floats(exchange_, exchanged_rows(exchange_->pages));
  work_->x = {work_->y, int(row_)};
  work_->hidden = {DType::kFloat32, choices_.size(), view_.shape.padded_width()};
  await_copies(*compute_, view_.timeout(), "sending the workers their input", work_);
}

void CpuShare::send_by_copy() {
  const int hidden = view_.shape.hidden;
  const auto x = std::make_shared<std::vector<char>>(size_t(call_.tokens) * hidden * size_of(call_.x_dtype));
  compute_->record()->wait(view_.timeout(), "a call's experts");  // The copy would wait for them with no limit.
  compute_->copy(x->data(), call_.x, x->size());
  await_copies(*compute_, view_.timeout(), "sending the workers their input", x);
  work_ = std::make_shared<ExpertWork>(view_.shape, call_, choices_);
  work_->x.fill(call_.x_dtype, x->data(), call_.tokens, hidden);
}

void CpuShare::run(std::span<const Task> tasks, const std::function<void()>& meanwhile) {
  work_->tasks.assign(tasks.begin(), tasks.end());
  workers_.run(work_, meanwhile);
}

// The GPU waits for the workers, so that this thread can dispatch the next layer meanwhile. Only the call that has the
// exchange may post.
void CpuShare::start(std::span<const Task> tasks, const std::function<void()>& meanwhile) {
  if (!exchange_ || !workers_.watching()) return run(tasks, meanwhile);
  work_->tasks.assign(tasks.begin(), tasks.end());
  const uint32_t ticket = workers_.post(work_);
  meanwhile();
  status_ = scratch_.status;
  launch_await_workers(view_.for_device(), ticket, status_, stream_);
}

const uint32_t* CpuShare::finish() {
  if (exchange_) {
    launch_scatter_rows(exchanged_rows(exchange_->pin), exchanged_choices(exchange_->pin), choices_.size(), row_,
                        scratch_.y, stream_);
    exchange_->last_read = compute_->record();
  } else if (work_) {
    return_by_copies();
  }
  return status_;
}

// A copy for each row would cost more than the workers saved. So the rows are copied in batches to the scratch's x and
// hidden, which the experts no longer need, and a kernel scatters them from there.
void CpuShare::return_by_copies() {
  compute_->record()->wait(view_.timeout(), "a call's experts");
  float* const bounce = static_cast<float*>(scratch_.x);
  const size_t room = std::min<size_t>((scratch_.y - bounce) / (row_ + 1), choices_.size());
  const Floats rows = make_floats(room * (row_ + 1));
  for (size_t first = 0; first < choices_.size(); first += room) {
    const size_t count = std::min(room, choices_.size() - first);
    for (size_t i = 0; i < count; ++i) std::copy_n(&work_->y[choices_[first + i] * row_], row_, &rows[i * row_]);
    memcpy(&rows[count * row_], &choices_[first], count * sizeof(uint32_t));
    compute_->copy(bounce, rows.get(), count * (row_ + 1) * sizeof(float));
    launch_scatter_rows(bounce, reinterpret_cast<uint32_t*>(bounce + count * row_), count, row_, scratch_.y, stream_);
    await_copies(*compute_, view_.timeout(), "writing the workers' results", rows);
  }
}

}  // namespace jmo
