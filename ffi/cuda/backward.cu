// The backward pass on a GPU, in float32. It follows cpu/backward.cc step by step.
#include "cuda/kernels.h"
#include "cuda/warp.cuh"

namespace jmo {
namespace {

constexpr int kThreads = 256, kTile = kTileTokens, kDepth = kRunColumns;
static_assert(kSums % kTile == 0);

// Which row of an array belongs to an entry of the sorted order.
enum class By { kToken, kChoice, kPosition };

struct Operand {
  float* start;
  By by;

  __device__ float* row(const Batch& batch, size_t position, int size) const {
    const size_t choice = batch.order[position];
    return start + (by == By::kPosition ? position : by == By::kChoice ? choice : choice / batch.top_k) * size;
  }
};

struct Product {
  Part part;
  bool transposed, adds;
  Operand in, out;
};

// Multiplies a task's tokens by one of its expert's matrices, or by that matrix's transpose. blockIdx.y picks the task,
// and blockIdx.x kTile outputs. A thread has four outputs of four tokens, and the operands pass through shared memory
// kDepth inputs at a time.
__global__ void __launch_bounds__(kThreads) multiply(const __grid_constant__ Batch batch, const Product product) {
  __shared__ float weights[kDepth][kTile + 1], values[kDepth][kTile + 1];
  const Task task = batch.tasks[blockIdx.y];
  if (!task.count) return;
  const Matrix matrix = batch.shape.matrix(product.part, batch.tasks[blockIdx.y]);
  const int inputs = product.transposed ? matrix.rows : matrix.columns;
  const int outputs = product.transposed ? matrix.columns : matrix.rows;
  const int first = blockIdx.x * kTile, my_output = threadIdx.x % 16, my_token = threadIdx.x / 16;
  if (first >= outputs) return;  // The grid is for the widest layer.
  float sum[4][4] = {};
  for (int k = 0; k < inputs; k += kDepth) {
    if (const int i = threadIdx.x; i < kTile) {
      float run[kRunColumns];
      const int along = i % kDepth, across = i / kDepth * kRunColumns;
      matrix.read(product.transposed ? k + along : first + i, product.transposed ? first + across : k, run);
#pragma unroll
      for (int j = 0; j < kRunColumns; ++j) (product.transposed ? weights[along][across + j] : weights[j][i]) = run[j];
    }
    for (int i = threadIdx.x; i < kDepth * kTile; i += kThreads) {
      const int along = i % kDepth, across = i / kDepth;
      values[along][across] = across < task.count ? product.in.row(batch, task.first + across, inputs)[k + along] : 0;
    }
    __syncthreads();
#pragma unroll
    for (int i = 0; i < 16 * kDepth; ++i) {
      const int d = i / 16, t = i / 4 % 4, o = i % 4;
      sum[t][o] = fmaf(weights[d][my_output + 16 * o], values[d][my_token + 16 * t], sum[t][o]);
    }
    __syncthreads();
  }
#pragma unroll
  for (int i = 0; i < 16; ++i) {
    const int token = my_token + i / 4 * 16, output = first + my_output + i % 4 * 16;
    if (token >= task.count) continue;
    float& out = product.out.row(batch, task.first + token, outputs)[output];
    const float value = sum[i / 4][i % 4];
    out = product.adds ? out + value : product.transposed ? value : matrix.with_bias(output, value);
  }
}

// Replaces gate and up by their gradients, and computes the gradient of the router's weight. One warp takes one choice.
__global__ void through_activation(const __grid_constant__ Batch batch, const Gradients grads) {
  const Task task = batch.tasks[blockIdx.y];
  if (blockIdx.x >= task.count) return;
  const size_t position = task.first + blockIdx.x, choice = batch.order[position];
  const Matrix down = batch.shape.matrix(kDown, task);
  float sum = 0;
  for (size_t i = position * down.columns + threadIdx.x; i < (position + 1) * down.columns; i += 32) {
    sum += batch.shape.activation.backward(grads.gate[i], grads.up[i], static_cast<float*>(batch.hidden)[i]);
  }
  for (int i = threadIdx.x; down.bias && i < down.rows; i += 32) {
    sum += down.bias[i] * grads.dy[choice / batch.top_k * down.rows + i];
  }
  sum = warp_sum(sum);
  if (threadIdx.x == 0) grads.weights[choice] = sum;
}

}  // namespace

void launch_backward(const Batch& batch, const Gradients& grads, int tasks, cudaStream_t stream) {
  const auto launch = [&](const Product& product) {
    const bool to_hidden = (product.part == kDown) != product.transposed;
    const int outputs = to_hidden ? batch.shape.padded_hidden() : batch.shape.padded_width();
    Launch{dim3(outputs / kTile, tasks), kThreads, stream}(multiply, batch, product);
  };
  const Operand x{static_cast<float*>(const_cast<void*>(batch.x)), By::kToken}, dx{batch.y, By::kChoice};
  const Operand gate{grads.gate, By::kPosition}, up{grads.up, By::kPosition};
  const bool gated = batch.shape.activation.gated;
  if (gated) launch({kGate, false, false, x, gate});
  launch({kUp, false, false, x, up});
  launch({kDown, true, false, {grads.dy, By::kToken}, {static_cast<float*>(batch.hidden), By::kPosition}});
  Launch{dim3(kTile, tasks), 32, stream}(through_activation, batch, grads);
  if (gated) launch({kGate, true, false, gate, dx});
  launch({kUp, true, gated, up, dx});
}

}  // namespace jmo
