// Every tier that this processor runs, against a scalar statement of the order in base/arithmetic.h.
#include "cpu/tiers.h"

#include <cfenv>
#include <cmath>
#include <random>

#include "base/exact_mode.h"
#include "tests/fixture.h"

namespace jmo::test {
namespace {

std::vector<float> random_floats(size_t count, float scale, unsigned seed) {
  std::vector<float> values(count);
  memcpy(values.data(), random_array(DType::kFloat32, count, scale, seed).data(), count * sizeof(float));
  return values;
}

float ordered_dot(const std::vector<float>& row, const float* x) {
  float sums[64] = {};
  for (size_t k = 0; k < row.size(); ++k) sums[k % 64] = fmaf(row[k], x[k], sums[k % 64]);
  for (int half = 32; half; half /= 2) {
    for (int i = 0; i < half; ++i) sums[i] += sums[i + half];
  }
  return sums[0];
}

// Projects the last rows of the matrix, and returns the last output.
float check_projection(const Matrix& matrix, int tokens, float x_scale) {
  constexpr int kCount = 12;
  const int first = matrix.rows - kCount, columns = matrix.columns;
  const std::vector<float> x = random_floats(tokens * columns, x_scale, tokens);
  std::vector<float> row(columns), expected(tokens * kCount);
  for (int r = 0; r < kCount; ++r) {
    for (int k = 0; k < columns; k += kRunColumns) matrix.read(first + r, k, &row[k]);
    for (int t = 0; t < tokens; ++t) {
      const float sum = ordered_dot(row, &x[t * columns]);
      CHECK(std::isfinite(sum));
      expected[t * kCount + r] = matrix.bias ? sum + matrix.bias[first + r] : sum;
    }
  }
  for (const std::string& tier : available_tiers()) {
    std::vector<float> y(expected.size(), NAN);
    std::vector<const float*> in;
    std::vector<float*> out;
    for (int t = 0; t < tokens; ++t) in.push_back(&x[t * columns]), out.push_back(&y[t * kCount]);
    find_kernels(tier).project(matrix, first, kCount, in.data(), out.data(), tokens);
    CHECK(!memcmp(y.data(), expected.data(), y.size() * sizeof(float)), tier, ", code ", int(matrix.format.code), ", ",
          tokens, " by ", columns);
  }
  return expected.back();
}

float check_projection(DType dtype, int columns, int tokens, bool biased, float weight_scale, float x_scale) {
  Matrix matrix = make_matrix(Format::plain(dtype), 16, columns);
  const std::vector<char> weights = random_array(dtype, matrix.rows * columns, weight_scale, columns);
  const std::vector<float> bias = random_floats(matrix.rows, 1, 1);
  matrix.start = weights.data(), matrix.bias = biased ? bias.data() : nullptr;
  return check_projection(matrix, tokens, x_scale);
}

TEST(tiers_project_in_the_stated_order) {
  for (const DType dtype : kDTypes) {
    for (const int columns : {64, 192, 1088}) {
      for (const int tokens : {1, 2, 3, 4, 5, 6, 7, 13}) check_projection(dtype, columns, tokens, tokens % 3, 1, 1);
    }
  }
}

TEST(tiers_keep_denormal_weights_and_products) {
  for (const int tokens : {1, 3}) {
    for (const DType dtype : kDTypes) {
      CHECK(std::fpclassify(check_projection(dtype, 128, tokens, false, 1e-5f, 1e-36f)) == FP_SUBNORMAL);
    }
    CHECK(check_projection(DType::kBFloat16, 128, tokens, false, 1e-39f, 1e30f) != 0);
  }
}

TEST(tiers_activate_and_accumulate_like_scalar_code) {
  constexpr int kCount = 1003;
  const std::vector<float> gate = random_floats(kCount, 30, 1), up = random_floats(kCount, 5, 2);
  const Activation activations[] = {{},
                                    {1.5957691f, 0.044715f, 0, INFINITY},
                                    {1.702f, 0, 1, 7},
                                    {.function = Activation::Function::kSoftCapped, .gate_cap = 4, .up_cap = 25}};
  for (const std::string& tier : available_tiers()) {
    std::vector<float> out(kCount), sum = up;
    for (const Activation& activation : activations) {
      find_kernels(tier).activate(activation, gate.data(), up.data(), out.data(), kCount);
      for (int i = 0; i < kCount; ++i) CHECK(to_bits(out[i]) == to_bits(activation(gate[i], up[i])), tier, " ", i);
    }
    find_kernels(tier).accumulate(0.3f, gate.data(), sum.data(), kCount);
    for (int i = 0; i < kCount; ++i) CHECK(to_bits(sum[i]) == to_bits(fmaf(0.3f, gate[i], up[i])), tier, " ", i);
  }
}

TEST(an_unknown_tier_is_refused_by_name) { CHECK_THROWS(find_kernels("mmx"), "mmx"); }

TEST(a_call_ignores_and_restores_the_floating_point_mode_of_its_thread) {
  Rig rig({.threads = 1});
  const Batch batch(rig.shape, 3, 4, 0);
  for (const Handler handler : kHandlers) {
    const Batch expected = rig.run(handler, batch);
    std::fesetround(FE_UPWARD);
    const Batch got = rig.run(handler, batch);
    volatile float tiny = 1e-30f;
    const volatile bool still_upward = 1.f + tiny > 1.f;
    std::fesetround(FE_TONEAREST);
    CHECK(got.y == expected.y && still_upward);
  }
}

}  // namespace
}  // namespace jmo::test
