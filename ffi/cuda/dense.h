// The launchers of the kernels around the experts. jax_moe_offload/ops holds their references.
#pragma once

#include "cuda/device.h"
#include "cuda/drafts.h"
#include "cuda/fork.h"
#include "cuda/low_rank.h"
#include "workers/dense.h"

namespace jmo {

void launch_add_norm(const AddNorm& norm, Queue queue);
// Launches a norm if it has rows, and returns the queue for the kernel that reads it.
inline Queue launch_first(const AddNorm& norm, Queue queue) {
  if (!norm.rows) return queue;
  launch_add_norm(norm, queue);
  return queue.overlapping();
}

// A dense layer for a decode step. A plain matrix takes up to kExactTokens tokens, in its own 16-bit dtype. If `norm`
// has rows, it is computed first, and its result is x.
void launch_linear(const Linear& linear, const LowRank& adapter, const AddNorm& norm, Queue queue);
// The same for a packed matrix. `beside` is a second layer with the same x, which runs in the same kernel:
// can_share_kernel must hold, and neither may have an adapter.
void launch_tiled_linear(Linear linear, const LowRank& adapter, AddNorm norm, Queue queue,
                         const Linear* beside = nullptr, int groups = 1);
// A block-diagonal dense layer. x is [tokens, groups, columns], and group g is multiplied by the g-th equal share of
// the matrix's rows. The matrix has one band, and each share has a multiple of 32 rows.
void launch_grouped_linear(const Linear& linear, int groups, Queue queue);
bool can_share_kernel(const Linear& first, const Linear& second);
void launch_take_rows(const TakeRows& take, Queue queue);

// The activation of a dense MLP. Gate and up lie side by side in each row.
struct Activate {
  int rows, width, stride;
  Activation activation;
  bool scaled;  // by the sigmoid of the column after up
  DType dtype;
  const float* first;  // gate or, without one, up
  void* output;

  JMO_SHARED void compute(size_t row, int column) const {
    if (column >= width) return;
    const float *gate = first + row * stride, *up = gate + (activation.gated ? width : 0);
    const float left = gate[column], right = up[column], logit = up[scaled ? width : 0];
    const float value = activation.gated ? activation(left, right) : activation.of(right);
    write_rounded(dtype, output, row * width + column, scaled ? value / (1 + expf(-logit)) : value);
  }
};
void launch_activate(const Activate& activate, Queue queue);

// A router's choice of experts, as in ops/router.py. The logits are the first `columns` of each row.
struct TopK {
  static constexpr int32_t kOwnChoice = -2;
  enum Scoring { kSoftmaxOfChosen, kSoftmax, kSigmoid, kRootOfSoftplus };

  int rows, columns, stride, k;
  const float* logits;
  int32_t* ids;
  float* weights;
  Scoring scoring = kSoftmaxOfChosen;
  bool renormalize = true;
  float scale = 1;
  int groups = 1, top_groups = 1, group_best = 2;
  const float* choice_bias = nullptr;
  const float* expert_scales = nullptr;  // Each multiplies its expert's weight.
  const int32_t* choices = nullptr;      // Each that is not kOwnChoice replaces an id.
  int choices_stride = 0;
  // The kernel indexes the logits by these unchecked. ExpertTable in models/weights.py checks them as they load.
  const int32_t* looked_up = nullptr;  // [rows, k]: ids from a table, in the place of the top k
};
void launch_top_k(const TopK& top, Queue queue);

// Small operations that run inside a captured call's first kernel, which saves a launch for each: the routing, and the
// activation of a shared expert. An operation with no rows is absent.
struct Prologue {
  Activate activate;
  TopK routing;
  Fork* fork = nullptr;  // Host only. Given if the next operation depends on that kernel alone.
};

// A decode step of a gated delta net; see ops/delta_step.py. Keys and values have 128 columns, and the convolution has
// two to four taps. `window` is the convolution's state, and `memory` the recurrent state.
struct DeltaStep {
  int batch, key_heads, heads, taps;
  int stride;   // of projected
  DType dtype;  // of convolution, norm and output
  float epsilon;
  bool sigmoid_gate;  // on the output, instead of SiLU
  const float* projected;
  const int32_t* rows;  // each sequence's row of the state; negative for padding
  const void *convolution, *norm;
  const float *log_rate, *step_bias;
  float *window, *memory;  // updated in place
  void* output;
  Drafts drafts;
  // Both are null, unless each key column has its own decay; see DeltaChunk.
  const float *gates = nullptr, *steps = nullptr;
  float lower_bound = 0;  // Used only with `steps`; see log_decay_of in recurrence.cuh.
};
void launch_delta_step(const DeltaStep& step, Queue queue);

// A decode step of Mamba-2; see ops/mamba.py. The head size is a multiple of four up to 256, and the convolution has
// two to four taps. `window` is the convolution's state, and `memory` the SSM's.
struct MambaStep {
  int batch, heads, head_size, groups, state_size, taps;
  int stride;   // of projected
  DType dtype;  // of convolution, its bias, norm and output
  float epsilon;
  const float* projected;                             // the gates, the channels, and each head's time step
  const int32_t* rows;                                // each sequence's row of the state; negative for padding
  const void *convolution, *convolution_bias, *norm;  // The bias may be null.
  const float *log_rate, *step_bias, *skip;
  float *window, *memory;  // updated in place
  void* output;
  float* scratch;   // [batch, channels]: the convolved x, B and C, and then the gated result in the place of x
  Drafts drafts;    // It keeps their rows of `projected`, but for the gates.
  float* replayed;  // scratch, [batch, drafts.most, channels]: the accepted drafts' convolved x, B and C

  JMO_SHARED int width() const { return heads * head_size; }
  JMO_SHARED int channels() const { return width() + 2 * groups * state_size; }
};
void launch_mamba_step(const MambaStep& step, Queue queue);

}  // namespace jmo
