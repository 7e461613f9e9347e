// A dense layer on the CPU workers. XLA's own widens all of a 16-bit matrix before it multiplies.
#include <algorithm>
#include <utility>

#include "core/exact_mode.h"
#include "cpu/dense.h"

namespace jmo {
namespace {

struct LinearWork final : Work {
  LinearWork(const Linear& linear, DType dtype)
      : matrix(linear.matrix),
        tokens(linear.tokens),
        stride(round_up(matrix.rows, kSums)),
        x(dtype, tokens, matrix.columns),
        y(make_floats(tokens * stride)) {}

  int next_phase(int threads) override {
    cut = cut.pieces() ? Cut() : Cut(matrix.rows, matrix.row_bytes(), threads);
    return cut.pieces();
  }

  void run(const Kernels& kernels, int piece) override {
    const int first = cut.start(piece), rows = cut.start(piece + 1) - first;
    const char* in[kTokensAtOnce];
    float* out[kTokensAtOnce];
    for (size_t at = 0; at < size_t(tokens); at += kTokensAtOnce) {
      const int count = std::min<int>(kTokensAtOnce, tokens - at);
      for (int t = 0; t < count; ++t) in[t] = x.row(at + t), out[t] = &y[(at + t) * stride + first];
      x.project(kernels, matrix, first, rows, in, out, count);
    }
  }

  const Matrix matrix;
  const int tokens;
  const size_t stride;
  Activations x;
  const Floats y;
  Cut cut;
};

}  // namespace

void run_linear_on_cpu(const Linear& linear, Workers& workers) {
  const Matrix& matrix = linear.matrix;
  const DType dtype = activation_dtype(workers.kernels(), matrix.format, linear.x_dtype, linear.tokens);
  const auto work = std::make_shared<LinearWork>(linear, dtype);
  work->x.fill(linear.x_dtype, linear.x, linear.tokens, matrix.columns);
  workers.run(work);
  const ExactMode exact;
  for (size_t t = 0; t < size_t(linear.tokens); ++t) {
    round_row(linear.y_dtype, &work->y[t * work->stride], matrix.rows, linear.y, t * matrix.rows);
  }
}

}  // namespace jmo
