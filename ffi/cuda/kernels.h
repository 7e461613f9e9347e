// The launchers of the kernels of an expert call. Each queues work on a stream and returns at once.
#pragma once

#include <span>

#include "cuda/device.h"
#include "protocol/scratch.h"

namespace jmo {

// What the expert kernels work on. blockIdx.y picks a Task, which is one expert and the choices that name it. A task
// may be empty.
struct Batch {
  Shape shape;
  CellSizes cells;
  int top_k;
  const Task* tasks;
  const uint32_t* order;
  const void* x;
  // The values between up and down, with a row for each position in `order`. In launch_exact every row is as long as
  // the widest layer's. In the other launchers it is as long as the task's own.
  void* hidden;
  float* y;
  const ptrdiff_t* upload_distance = nullptr;  // see Plan
};

// gate.cc. The next kernel must not start early.
void launch_wait_at_gate(const Gate& gate, cudaStream_t stream);

// captured.cu
void launch_edit(const View& view, const Edit& edit, Receipt* receipt, cudaStream_t stream);
void launch_captured(const View& view, const Call& call);

// Gate, up and down with the CPU's order of summation, and so with its bits. x and hidden are float32.
void launch_plain_experts(const Batch& batch, int tasks, int tokens, Queue queue);
void launch_tiled_experts(const Batch& batch, int tasks, int tokens, Queue queue);
inline void launch_exact(const Batch& batch, int tasks, int tokens, Queue queue) {
  (batch.shape.tiled ? launch_tiled_experts : launch_plain_experts)(batch, tasks, tokens, queue);
}

// tensor_cores.cu. x and hidden are in `dtype`, and so must plain experts be. A task has at most kTileTokens choices.
void launch_tensor_cores(const Batch& batch, DType dtype, int tasks, cudaStream_t stream);

// backward.cu: in float32, with at most kTileTokens to a task. The batch's hidden and y take gradients.
struct Gradients {
  float *dy, *gate, *up, *weights;
};
void launch_backward(const Batch& batch, const Gradients& grads, int tasks, cudaStream_t stream);

// hosted.cu. The first three take the steps of protocol/sorted_choices.h.
void launch_sort(const View& view, const Call& call, int experts, const SortedChoices& sorted,
                 const RoutingCopy& routing);
void launch_make_tasks(const SortedChoices& sorted, const Kind& kind, std::span<const Located> experts, Task* tasks,
                       int capacity, cudaStream_t stream);
void launch_set_routes(const Call& call, const SortedChoices& sorted, std::span<const int> experts, Route route);
// Converts an array shaped like the call's x to `dtype`, and pads each row with zeros.
void launch_pad_rows(const Shape& shape, const Call& call, const void* from, DType dtype, void* to);
// Writes a padded row of x for each of these choices.
void launch_gather_rows(const Shape& shape, const Call& call, const uint32_t* choices, int rows, float* to);
// Row i of `from` becomes row choices[i] of `to`.
void launch_scatter_rows(const float* from, const uint32_t* choices, int rows, int columns, float* to,
                         cudaStream_t stream);
// Waits for the reply to Workers::post, and writes a Status.
void launch_await_workers(const View& view, uint32_t ticket, uint32_t* status, cudaStream_t stream);
// Writes the call's y: the weighted sum of the rows of `y`, one for each choice. If `status` is not healthy, it writes
// NaN.
void launch_combine(const Shape& shape, const Call& call, const float* y, const uint32_t* status = nullptr);

}  // namespace jmo
