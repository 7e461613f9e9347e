// The residual addition and RMS norm on the CPU. It is native because XLA chooses the order of a sum by the array's
// shape, so its norm of a row would depend on the batch.
#include "base/exact_mode.h"
#include "cpu/dense.h"

namespace jmo {
namespace {

float mean_square(const float* x, int columns) {
  constexpr int kVectorWidth = 16;
  float sums[kVectorWidth] = {}, total = 0;
  int c = 0;
  for (; c + kVectorWidth <= columns; c += kVectorWidth) {
    for (int i = 0; i < kVectorWidth; ++i) sums[i] += x[c + i] * x[c + i];
  }
  for (; c < columns; ++c) total += x[c] * x[c];
  for (const float sum : sums) total += sum;
  return total / columns;
}

template <DType kType>
void normalize(const Norm& norm, std::vector<float>& x) {
  if (!norm.scale) return;
  const float gain = norm.gain / sqrtf(mean_square(x.data(), x.size()) + norm.epsilon);
  for (size_t c = 0; c < x.size(); ++c) x[c] = x[c] * gain * (read_as_float(kType, norm.scale, c) + norm.offset);
}

}  // namespace

void run_add_norm_on_cpu(const AddNorm& norm) {
  const ExactMode exact;
  const int columns = norm.columns;
  const float scalar = norm.scalar ? *norm.scalar : 1;
  std::vector<float> x(columns), narrow(norm.narrow ? columns : 0);
  with_dtype(norm.dtype, [&](auto dtype) {
    for (size_t start = 0; start < size_t(norm.rows) * columns; start += columns) {
      for (int c = 0; c < columns; ++c) x[c] = norm.wide ? norm.wide[start + c] : 0;
      for (size_t c = 0; c < narrow.size(); ++c) narrow[c] = read_as_float(dtype, norm.narrow, start + c);
      normalize<dtype()>(norm.of_wide, x), normalize<dtype()>(norm.of_narrow, narrow);
      for (size_t c = 0; c < narrow.size(); ++c) x[c] += narrow[c];
      normalize<dtype()>(norm.of_terms, x);
      for (int c = 0; c < columns; ++c) x[c] = (norm.x[start + c] + norm.factor * x[c]) * scalar;
      if (norm.total) std::copy(x.begin(), x.end(), norm.total + start);
      normalize<dtype()>(norm.of_total, x);
      if (norm.normed) round_row(norm.normed_dtype, x.data(), columns, norm.normed, start);
    }
  });
}

}  // namespace jmo
