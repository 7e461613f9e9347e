// A dense layer on the CPU workers. XLA's own product converts all of a 16-bit matrix to float32 before it multiplies.
#include <algorithm>
#include <utility>
#include <vector>

#include "base/exact_mode.h"
#include "cpu/dense.h"

namespace jmo {
namespace {

// Each band's results start a whole number of tiles into a row of y.
struct LinearWork final : Work {
  LinearWork(const Linear& linear, DType dtype)
      : matrix(linear.matrix),
        tokens(linear.tokens),
        int8(linear.int8_activations),
        stride(round_up(matrix.rows() + matrix.count * kTileRows, kSums)),
        x(dtype, tokens, matrix.columns()),
        y(make_floats(tokens * stride)) {
    for (int b = 0; b < matrix.count; ++b) start[b + 1] = start[b] + round_up(matrix.band[b].rows, kTileRows);
  }

  int next_phase(int threads) override {
    const Matrix& first = matrix.band[0];
    cut = cut.pieces() ? Cut() : Cut(first.format.tiled ? start[matrix.count] : first.rows, first, 1, threads);
    return cut.pieces();
  }

  void run(const Kernels& kernels, int piece) override {
    float* out[kTokensAtOnce];
    for (size_t at = 0; at < size_t(tokens); at += kTokensAtOnce) {
      const int count = std::min<int>(kTokensAtOnce, tokens - at);
      Inputs inputs(kernels, x.dtype(), int8, version);
      for (int t = 0; t < count; ++t) inputs.add(x.row(at + t));
      for (int b = 0; b < matrix.count; ++b) {
        const int first = std::max<int>(cut.start(piece), start[b]),
                  end = std::min<int>(cut.start(piece + 1), start[b + 1]);
        if (first >= end) continue;
        for (int t = 0; t < count; ++t) out[t] = &y[(at + t) * stride + first];
        inputs.project(matrix.band[b], first - start[b], end - first, out);
      }
    }
  }

  const Bands matrix;
  const int tokens;
  const bool int8;
  const size_t stride;
  const uint64_t version = Inputs::new_version();
  int start[kMostBands + 1] = {};
  Activations x;
  const Floats y;
  Cut cut;
};

}  // namespace

void run_linear_on_cpu(const Linear& linear, Workers& workers) {
  const Bands& matrix = linear.matrix;
  const bool plain_bfloat16 = matrix.band[0].format == Format::plain(DType::kBFloat16);
  const DType dtype = activation_dtype(workers.kernels(), plain_bfloat16, linear.x_dtype, linear.tokens);
  const auto work = std::make_shared<LinearWork>(linear, dtype);
  work->x.fill(linear.x_dtype, linear.x, linear.tokens, matrix.columns());
  workers.run(work);
  const ExactMode exact;
  for (size_t t = 0; t < size_t(linear.tokens); ++t) {
    float* y = linear.y + t * matrix.rows();
    for (int b = 0; b < matrix.count; ++b) {
      const float* from = &work->y[t * work->stride + work->start[b]];
      std::copy_n(from, matrix.band[b].rows, y + matrix.top[b]);
    }
    for (int r = 0; linear.bias && r < matrix.rows(); ++r) y[r] = linear.with_bias(r, y[r]);
  }
}

void run_grouped_linear_on_cpu(const Linear& linear, int groups, Workers& workers) {
  const Matrix& whole = linear.matrix.band[0];
  const size_t tokens = linear.tokens, rows = whole.rows / groups, x_bytes = whole.columns * size_of(linear.x_dtype);
  std::vector<char> x(tokens * x_bytes);
  std::vector<float> y(tokens * rows);
  Linear own = linear;
  own.x = x.data(), own.y = y.data();
  for (int group = 0; group < groups; ++group) {
    own.matrix = {};
    own.matrix.add({whole.format, int(rows), whole.columns, whole.start + whole.bytes(group * rows)});
    for (size_t t = 0; t < tokens; ++t)
      std::copy_n(static_cast<const char*>(linear.x) + (t * groups + group) * x_bytes, x_bytes, &x[t * x_bytes]);
    run_linear_on_cpu(own, workers);
    for (size_t t = 0; t < tokens; ++t) std::copy_n(&y[t * rows], rows, linear.y + (t * groups + group) * rows);
  }
}

void take_rows_on_cpu(const TakeRows& take) {
  const ExactMode exact;
  for (int index = 0; index < take.count; ++index) {
    for (int column = 0; column < take.matrix.columns(); column += kRunColumns) take.take_run(index, column);
  }
}

}  // namespace jmo
