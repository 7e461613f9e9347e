// The small kernels around a hosted call's experts; see their launchers in kernels.h. None starts early.
#include <vector>

#include "cuda/combine.cuh"
#include "cuda/kernels.h"

namespace jmo {
namespace {

constexpr int kThreads = 128, kScatterThreads = 512, kSortThreads = 1024;

// The first block sorts, and any others copy the routing.
__global__ void __launch_bounds__(kSortThreads)
    sort(const __grid_constant__ View view, const __grid_constant__ Call call, int experts, SortedChoices sorted,
         RoutingCopy routing) {
  if (blockIdx.x == 0) return sort_by_expert(Block{}, call, experts, sorted);
  const int choice = (blockIdx.x - 1) * kSortThreads + threadIdx.x;
  if (choice < call.choices()) copy_choice(view, call, routing, choice);
}

__global__ void write_tasks(SortedChoices sorted, const __grid_constant__ Kind kind,
                            const __grid_constant__ ExpertList list, Task* tasks, int capacity) {
  make_tasks(Block{}, sorted, kind, list, kTileTokens, tasks, capacity);
}

__global__ void write_routes(SortedChoices sorted, const __grid_constant__ ExpertList list, Route route,
                             Route* routes) {
  set_routes(Block{}, sorted, list.id[blockIdx.x], route, routes);
}

__global__ void pad_rows(const __grid_constant__ Shape shape, DType from_dtype, const void* from, DType dtype,
                         void* to) {
  const int64_t token = blockIdx.x;
  for (int c = threadIdx.x; c < shape.padded_hidden(); c += kThreads) {
    const float value = c < shape.hidden ? read_as_float(from_dtype, from, token * shape.hidden + c) : 0.f;
    write_rounded(dtype, to, token * shape.padded_hidden() + c, value);
  }
}

// Returns choices[blockIdx.x]. The list may be in host memory, where each read crosses PCIe, so one thread reads it for
// the block.
__device__ __forceinline__ uint32_t choice_of_block(const uint32_t* choices) {
  __shared__ uint32_t choice;
  if (threadIdx.x == 0) choice = __ldcv(choices + blockIdx.x);
  __syncthreads();
  return choice;
}

// A block writes the row of x for one of the workers' choices, as padded float32.
__global__ void gather_rows(const __grid_constant__ Shape shape, const __grid_constant__ Call call,
                            const uint32_t* choices, float4* to) {
  const int64_t start = int64_t(choice_of_block(choices) / call.top_k) * shape.hidden;
  const auto x = [&](int c) { return c < shape.hidden ? read_as_float(call.x_dtype, call.x, start + c) : 0.f; };
  const int quads = shape.padded_hidden() / 4;
  for (int q = threadIdx.x; q < quads; q += kThreads)
    to[size_t(blockIdx.x) * quads + q] = {x(4 * q), x(4 * q + 1), x(4 * q + 2), x(4 * q + 3)};
}

// blockIdx.x picks a row. A thread makes only one load, since each may be a round trip across PCIe.
__global__ void scatter_rows(const float4* from, const uint32_t* choices, int quads, float4* to) {
  const int q = blockIdx.y * kScatterThreads + threadIdx.x;
  const float4 quad = q < quads ? __ldcv(from + size_t(blockIdx.x) * quads + q) : float4{};
  const size_t choice = choice_of_block(choices);
  if (q < quads) to[choice * quads + q] = quad;
}

// One thread waits for the workers' reply. With a `patience_ns` it gives up after that long, and closes the gate.
__global__ void await_workers(const __grid_constant__ View view, uint32_t number, uint64_t patience_ns,
                              uint32_t* status) {
  const Ticket ticket{.lane = kHostedMailbox, .number = number, .posted_ns = Block{}.now()};
  const Reply reply = await_reply(Block{}, view, ticket, patience_ns);
  close_gate_if_late(view, reply);
  *status = reply.answer == Answer::kCame ? kHealthy : kFailed;
}

// The weighted sum of combine.cuh. A row with no computed choice, such as padding, gets zeros without any load from
// `y`.
__global__ void combine_all(const __grid_constant__ Shape shape, const __grid_constant__ Call call, const float* y,
                            const uint32_t* status) {
  const Terms terms(call, 0);
  const bool failed = status && *status != kHealthy;
  bool is_padding = !failed && call.choices_per_row() <= Terms::kCount;
#pragma unroll
  for (int i = 0; i < Terms::kCount; ++i) is_padding &= !is_computed(terms.route[i]);
  if (!is_padding) return combine(shape, call, terms, y, y, failed);
  const int first = 4 * (blockIdx.y * kCombineThreads + threadIdx.x);
  for (int c = first; c < min(first + 4, shape.hidden); ++c)
    write_rounded(call.y_dtype, call.y, int64_t(blockIdx.x) * shape.hidden + c, 0.f);
}

}  // namespace

void launch_sort(const View& view, const Call& call, int experts, const SortedChoices& sorted,
                 const RoutingCopy& routing) {
  const int copiers = routing.ids ? (call.choices() + kSortThreads - 1) / kSortThreads : 0;
  Launch{dim3(1 + copiers), kSortThreads, static_cast<cudaStream_t>(call.stream)}(sort, view, call, experts, sorted,
                                                                                  routing);
}

void launch_make_tasks(const SortedChoices& sorted, const Kind& kind, std::span<const Located> experts, Task* tasks,
                       int capacity, cudaStream_t stream) {
  in_lists(experts, [&](const ExpertList& list) {
    Launch{1, ExpertList::kMost, stream}(write_tasks, sorted, kind, list, tasks, capacity);
  });
}

void launch_set_routes(const Call& call, const SortedChoices& sorted, std::span<const int> experts, Route route) {
  std::vector<Located> unplaced;
  for (const int id : experts) unplaced.push_back({id, nullptr});
  in_lists(unplaced, [&](const ExpertList& list) {
    Launch{dim3(list.count), kThreads, static_cast<cudaStream_t>(call.stream)}(write_routes, sorted, list, route,
                                                                               call.routes);
  });
}

void launch_pad_rows(const Shape& shape, const Call& call, const void* from, DType dtype, void* to) {
  Launch{dim3(call.tokens), kThreads, static_cast<cudaStream_t>(call.stream)}(pad_rows, shape, call.x_dtype, from,
                                                                              dtype, to);
}

void launch_gather_rows(const Shape& shape, const Call& call, const uint32_t* choices, int rows, float* to) {
  Launch{dim3(rows), kThreads, static_cast<cudaStream_t>(call.stream)}(gather_rows, shape, call, choices,
                                                                       reinterpret_cast<float4*>(to));
}

void launch_scatter_rows(const float* from, const uint32_t* choices, int rows, int columns, float* to,
                         cudaStream_t stream) {
  const int quads = columns / 4;
  Launch{dim3(rows, (quads + kScatterThreads - 1) / kScatterThreads), kScatterThreads, stream}(
      scatter_rows, reinterpret_cast<const float4*>(from), choices, quads, reinterpret_cast<float4*>(to));
}

void launch_await_workers(const View& view, uint32_t ticket, uint32_t* status, cudaStream_t stream) {
  if (view.patience_ns) {
    Launch{1, 1, stream}(await_workers, view, ticket, view.patience_ns, status);
    launch_wait_at_gate(view.gate, stream);
  }
  Launch{1, 1, stream}(await_workers, view, ticket, uint64_t{0}, status);
}

void launch_combine(const Shape& shape, const Call& call, const float* y, const uint32_t* status) {
  const Launch launch{combine_grid(shape, call), kCombineThreads, static_cast<cudaStream_t>(call.stream)};
  launch(combine_all, shape, call, y, status);
}

}  // namespace jmo
