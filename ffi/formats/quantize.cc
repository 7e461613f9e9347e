#include "formats/quantize.h"

#include <algorithm>
#include <vector>

#include "base/error.h"
#include "base/exact_mode.h"

namespace jmo {
namespace {

template <int kBits>
float nearest_code(float value) {
  constexpr float kRounder = 0x1.8p23f, kLowest = -(1 << (kBits - 1)), kHighest = -kLowest - 1;
  const float clamped = value > kLowest ? (value < kHighest ? value : kHighest) : kLowest;
  return clamped + kRounder - kRounder;
}

// Tries several codes for the largest weight, fits a scale to each set of codes by least squares, and keeps the best.
template <int kBits, int kBlock>
float best_scale(const float* weights) {
  constexpr int kVectorWidth = 8, kTrials = kBits == 4 ? 7 : 1;
  float largest = 0;
  for (int i = 0; i < kBlock; ++i) {
    if (fabsf(weights[i]) > fabsf(largest)) largest = weights[i];
  }
  if (fabsf(largest) < 0x1p-100f) return 0;
  double scale = 0, best = -1;
  for (int trial = 0; trial < kTrials; ++trial) {
    const float inverse = (kBits == 4 ? -7.f - 0.3f * trial : -127.f) / largest;
    float products[kVectorWidth] = {}, squares[kVectorWidth] = {};
    for (int i = 0; i < kBlock; i += kVectorWidth) {
      for (int j = 0; j < kVectorWidth; ++j) {
        const float code = nearest_code<kBits>(weights[i + j] * inverse);
        products[j] += code * weights[i + j], squares[j] += code * code;
      }
    }
    double product = 0, square = 0;
    for (int j = 0; j < kVectorWidth; ++j) product += products[j], square += squares[j];
    if (product * product > best * square) best = product * product / square, scale = product / square;
  }
  return scale;
}

template <int kBits, int kBlock>
bool quantize_as(const Tensor& tensor, uint8_t* codes, uint16_t* scales) {
  const int columns = round_up(tensor.columns, kBlock);
  std::vector<float> weights(size_t(tensor.rows) * columns);
  tensor.pack(DType::kFloat32, tensor.rows, columns, reinterpret_cast<char*>(weights.data()));
  if (std::count_if(weights.begin(), weights.end(), [](float w) { return !(fabsf(w) < INFINITY); })) return false;
  for (size_t block = 0; block < weights.size() / kBlock; ++block) {
    const float* from = &weights[block * kBlock];
    scales[block] = to_bfloat16(best_scale<kBits, kBlock>(from));
    const float scale = read_as_float(DType::kBFloat16, scales, block), inverse = scale ? 1 / scale : 0;
    int code[kBlock];
    for (int i = 0; i < kBlock; ++i) code[i] = int(nearest_code<kBits>(from[i] * inverse));
    for (int i = 0; i < kBlock; i += 8 / kBits) *codes++ = kBits == 8 ? code[i] : (code[i] & 0xf) | code[i + 1] * 16;
  }
  return true;
}

}  // namespace

bool quantize(const Tensor& tensor, int bits, uint8_t* codes, uint16_t* scales) {
  const ExactMode exact;
  if (bits == 8) return quantize_as<8, 64>(tensor, codes, scales);
  if (bits == 4) return quantize_as<4, 32>(tensor, codes, scales);
  throw Error("cannot quantize to ", bits, " bits; use 8 or 4");
}

void dequantize(const Matrix& matrix, float* to) {
  const ExactMode exact;
  for (int r = 0; r < matrix.rows; ++r) {
    for (int c = 0; c < matrix.columns; c += kRunColumns, to += kRunColumns) matrix.read(r, c, to);
  }
}

}  // namespace jmo
