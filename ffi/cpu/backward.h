// The backward pass on the CPU: for each choice, y's gradient taken back through its expert.
#pragma once

#include "workers/work.h"

namespace jmo {

// Where the forward pass leaves an expert's output in y, this leaves the gradient of its input.
class BackwardWork final : public ExpertWork {
 public:
  BackwardWork(const Shape& shape, const Call& call, std::span<const uint32_t> order);

  int next_phase(int threads) override;
  void run(const Kernels& kernels, int piece) override;

  Activations dy;                   // by token
  std::vector<float> weight_grads;  // by choice

 private:
  std::vector<Task> pieces_;
};

}  // namespace jmo
