// The CPU workers' part of a hosted call on a GPU. It sends their rows of x to the host, and brings their results back
// into the scratch's y. Both go through an Exchange if one is free, and otherwise by copies.
#pragma once

#include "cuda/exchange.h"
#include "cuda/kernels.h"
#include "workers/workers.h"

namespace jmo {

// See Evaluation for the meaning of its steps.
class CpuShare {
 public:
  CpuShare(const View& view, const Call& call, const Scratch& scratch, std::unique_ptr<Stream> compute,
           Workers& workers, Exchanges& exchanges)
      : view_(view),
        call_(call),
        scratch_(scratch),
        stream_(static_cast<cudaStream_t>(call.stream)),
        compute_(std::move(compute)),
        row_(view.shape.padded_hidden()),
        workers_(workers),
        exchanges_(exchanges) {}

  std::vector<Task> prepare(std::span<const int> experts, std::span<const int32_t> ids,
                            std::span<const uint32_t> counts);
  void run(std::span<const Task> tasks, const std::function<void()>& meanwhile);
  void start(std::span<const Task> tasks, const std::function<void()>& meanwhile);
  // Queues the results' return, if there are any. Returns where the device will have a Status of the workers, or null.
  const uint32_t* finish();

 private:
  void send_by_exchange();
  void send_by_copy();
  void return_by_copies();
  float* exchanged_rows(const Memory& memory) const { return reinterpret_cast<float*>(memory.get()); }
  uint32_t* exchanged_choices(const Memory& memory) const {
    return reinterpret_cast<uint32_t*>(exchanged_rows(memory) + choices_.size() * row_);
  }

  const View& view_;
  const Call& call_;
  const Scratch& scratch_;
  const cudaStream_t stream_;
  const std::unique_ptr<Stream> compute_;  // the same stream
  const size_t row_;
  Workers& workers_;
  Exchanges& exchanges_;
  std::vector<uint32_t> choices_;  // the workers', sorted by expert
  std::shared_ptr<ExpertWork> work_;
  std::shared_ptr<Exchange> exchange_;
  uint32_t* status_ = nullptr;
};

}  // namespace jmo
