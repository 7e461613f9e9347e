// The kernels that run the protocol of protocol/captured.h on a GPU. A captured call is begin_call, then the two
// kernels of the experts, and then end_call.
#include "cuda/combine.cuh"
#include "cuda/kernels.h"
#include "cuda/top_k.cuh"
#include "protocol/takeover.h"

namespace jmo {
namespace {

constexpr int kPlanThreads = kMaxChoices;

__global__ void edit_map(const __grid_constant__ View view, const __grid_constant__ Edit edit, Receipt* receipt) {
  __shared__ uint32_t refused;
  apply_edit(Block{}, view, edit, receipt, refused);
}

// Prefetches the first bytes of each chosen expert into the L2 cache while the plan is made. These blocks hold no lane,
// so the place that they read from the map may be stale or even freed. That is safe, since a prefetch cannot fault.
struct Prefetch {
  static constexpr int kLine = 128;
  int blocks_each, bytes_each;

  // No more than the L2 cache can keep until it is read, beside what every layer uses.
  static Prefetch of(int choices, const DeviceProfile& profile) {
    constexpr int kMostChoices = 32, kBlocksOnAnH100 = 128, kMostBytes = 10 << 20;
    if (choices > kMostChoices) return {};
    return {std::max(1, profile.scaled(kBlocksOnAnH100) / choices),
            std::min(kMostBytes, profile.l2_bytes / 4 * 3) / choices};
  }

  template <class Await>
  __device__ __forceinline__ void operator()(const View& view, const Call& call, int block, Await await_ids) const {
    const unsigned layer = *call.layer;
    if (layer >= view.layers) return;
    const int bytes = min(size_t(bytes_each), view.kinds[layer].record_bytes());
    const unsigned id = await_ids()[block / blocks_each];
    if (id >= view.shape.experts) return;
    const Place place = atomic::peek(view.map[layer * view.shape.experts + id]);
    if (!is_resident(place)) return;
    for (int at = (block % blocks_each * kPlanThreads + threadIdx.x) * kLine; at < bytes;
         at += blocks_each * kPlanThreads * kLine) {
      prefetch_to_l2(address(place) + at);
    }
  }
};

// The jobs of begin_call's blocks. Block 0 makes the plan. The next ones convert x to padded float32, the next compute
// a shared expert's activation, and the rest prefetch.
struct Roles {
  int first_to_activate, first_to_prefetch;
  int activating_per_row;
};

// Blocks cannot share the router's result, so each one that needs the ids routes for itself, and block 0 also writes
// them out. Block 0 enters its lane and reads the map before it waits for the logits.
template <class Router>
__global__ void __launch_bounds__(kPlanThreads)
    begin_call(const __grid_constant__ View view, const __grid_constant__ Call call,
               const __grid_constant__ Prologue prologue, Plan* plan, float* x, Roles roles, Prefetch prefetch) {
  __shared__ int32_t chosen_ids[kMaxChoices];
  release_next();
  const TopK& routing = prologue.routing;
  const auto choose_rows = [&](int first_row) {
    for (int row = first_row; row < routing.rows; row += kPlanThreads / 32) {
      const Chosen chosen = Router{}(routing, row);
      if (lane() < routing.k) chosen_ids[row * routing.k + lane()] = chosen.id;
      if (blockIdx.x == 0) chosen.write(routing, row);
    }
  };
  // With no early start the logits are there already, so the last warps route while the first enters its lane.
  if (!kStartsEarly && (blockIdx.x == 0 || blockIdx.x >= roles.first_to_prefetch))
    choose_rows((kPlanThreads - 1 - threadIdx.x) / 32);
  const auto await_ids = [&]() -> const int32_t* {
    await_previous();
    if (!routing.rows) return call.ids;
    if (kStartsEarly) choose_rows(threadIdx.x / 32);
    __syncthreads();
    return chosen_ids;
  };
  if (blockIdx.x == 0) {
    __shared__ Planning planning;
    return plan_call(Block{}, view, call, planning, *plan, await_ids);
  }
  if (blockIdx.x >= roles.first_to_prefetch)
    return prefetch(view, call, blockIdx.x - roles.first_to_prefetch, await_ids);
  await_previous();
  if (const int block = blockIdx.x - roles.first_to_activate; block >= 0) {
    const int per_row = roles.activating_per_row;
    return prologue.activate.compute(block / per_row, block % per_row * kPlanThreads + threadIdx.x);
  }
  const int index = (blockIdx.x - 1) * kPlanThreads + threadIdx.x, padded = view.shape.padded_hidden();
  if (index < call.tokens * padded) x[index] = call.padded_x(view.shape.hidden, padded, index);
}

// Not inlined, so that the usual path through end_call stays short.
__device__ __noinline__ void take_over_in_block(const View& view, const Call& call, Plan& plan, ExpertRows rows,
                                                Takeover& own) {
  take_over(Block{}, view, call, plan, rows, own);
}

// For a call under a watchdog that cannot take over. One thread waits for the workers until its patience runs out, and
// then closes the gate, at which the stream waits next.
__global__ void await_or_close_gate(const __grid_constant__ View view, Plan* plan) {
  const Block block;
  const Ticket ticket = plan->ticket;
  if (!ticket.cpu_experts) return;
  const uint64_t computed = block.now();
  close_gate_if_late(view, await_reply(block, view, ticket, view.patience_ns));
  const uint64_t waited = block.now() - computed;
  plan->ticket.posted_ns += waited;  // or end_call would charge the wait to PCIe
  atomic::add(view.control->counters.cpu_wait_ns, waited);
}

// Logs the call, waits for any reply from the workers, adds up the experts' outputs, updates the routes' costs and
// leaves the lane. The grid is that of combine.cuh. One block, the leader, does what is needed only once. With an early
// start it writes the log while the experts still run. Without one it is an extra block past the last column, and
// writes the log while the others sum.
template <bool kTakesOver>
__global__ void __launch_bounds__(kCombineThreads, kTakesOver ? 4 : 1)
    end_call(const __grid_constant__ View view, const __grid_constant__ Call call, Plan* plan, ExpertRows rows) {
  __shared__ uint64_t number;
  __shared__ Takeover own;
  release_next();
  const Block block;
  const Ticket ticket = plan->ticket;
  const bool healthy = ticket.status == kHealthy;
  const bool leader = blockIdx.x == 0 && blockIdx.y == (kStartsEarly ? 0 : gridDim.y - 1);
  if (healthy && leader) log_call(block, view, call, number);
  Terms first_terms(call, 0);
  await_previous();
  if (!healthy) return combine(view.shape, call, first_terms, rows.y, nullptr, true);

  if (!ticket.cpu_experts && leader && threadIdx.x == 0)
    leave_lane(view, ticket);  // Early, so its store overlaps the sum.
  const uint64_t computed = block.now();
  Reply reply{Answer::kCame};
  if (ticket.cpu_experts) {
    block.each(1, [&](int) { own.reply = await_reply(block, view, ticket, kTakesOver ? view.patience_ns : 0); });
    if constexpr (kTakesOver) {
      if (own.reply.answer == Answer::kLate) {
        take_over_in_block(view, call, *plan, rows, own);
        first_terms = Terms(call, 0);  // so that they hold no registers meanwhile
      }
    }
    reply = own.reply;
  }
  const uint64_t answered = block.now();
  const bool by_mail = ticket.cpu_experts && reply.answer == Answer::kCame;
  combine(view.shape, call, first_terms, rows.y, by_mail ? view.mail_y(ticket.lane) : rows.y,
          reply.answer == Answer::kFailed);

  if (leader && threadIdx.x == 0 && ticket.cpu_experts + ticket.uploads && reply.answer == Answer::kCame) {
    // If the reply was there at the first look, only the workers know how long they took.
    constexpr uint64_t kOneLookNs = 5000;
    const uint64_t waited = answered - computed;
    Control& control = *view.control;
    const uint64_t cpu_ns = waited > kOneLookNs ? answered - ticket.posted_ns : reply.busy_ns;
    // The disk's time says nothing of what an expert in RAM costs the workers.
    if (!ticket.reads_disk) learn_cost(control.costs.cpu, cpu_ns, ticket.cpu_experts, kLatencies.cpu);
    learn_cost(control.costs.pcie, computed - ticket.posted_ns, ticket.uploads, kLatencies.pcie);
    atomic::add(control.counters.cpu_wait_ns, waited);
  }
  if (ticket.cpu_experts) {
    // The mailbox goes with the lane, so the last block to have read it leaves.
    __syncthreads();
    if (threadIdx.x == 0 && atomic::add(plan->finishers, 1u) + 1 == gridDim.x * gridDim.y) leave_lane(view, ticket);
  }
}

}  // namespace

void launch_edit(const View& view, const Edit& edit, Receipt* receipt, cudaStream_t stream) {
  Launch{1, kMaxChanges, stream}(edit_map, view, edit, receipt);
}

void launch_captured(const View& view, const Call& call) {
  const Queue queue(static_cast<cudaStream_t>(call.stream), call.early);
  const Shape& shape = view.shape;
  const Scratch scratch(shape, call.tokens, call.top_k, false, call.scratch);
  Plan* plan = scratch.plan;
  const Prologue prologue = call.prologue ? *call.prologue : Prologue{};
  const auto blocks_for = [](int threads) { return (threads + kPlanThreads - 1) / kPlanThreads; };
  Roles roles{1 + blocks_for(call.tokens * shape.padded_hidden()), 0, blocks_for(prologue.activate.width)};
  roles.first_to_prefetch = roles.first_to_activate + prologue.activate.rows * roles.activating_per_row;
  const Prefetch prefetch = Prefetch::of(call.choices(), device_profile());
  with_router(prologue.routing, [&](auto router) {
    Launch{dim3(roles.first_to_prefetch + prefetch.blocks_each * call.choices()), kPlanThreads, queue}(
        begin_call<decltype(router)>, view, call, prologue, plan, static_cast<float*>(scratch.x), roles, prefetch);
  });
  const auto end = view.takes_over() ? end_call<true> : end_call<false>;
  const bool starts_early = traits_of_kernel(reinterpret_cast<const void*>(end), false).starts_early;
  if (prologue.fork && !starts_early) prologue.fork->mark();
  const Batch batch{shape,     view.cells,     call.top_k, plan->task,           plan->order,
                    scratch.x, scratch.hidden, scratch.y,  plan->upload_distance};
  launch_exact(batch, call.choices(), call.tokens, queue.overlapping());
  Queue last = queue.overlapping();
  if (view.patience_ns && !view.takes_over()) {
    last = queue.stream;
    Launch{1, 1, last}(await_or_close_gate, view, plan);
    launch_wait_at_gate(view.gate, queue.stream);
  }
  dim3 grid = combine_grid(shape, call);
  grid.y += !starts_early;
  const ExpertRows rows{static_cast<float*>(scratch.x), static_cast<float*>(scratch.hidden), scratch.y};
  Launch{grid, kCombineThreads, last}(end, view, call, plan, rows);
}

}  // namespace jmo
