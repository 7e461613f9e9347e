// The kernels, over a vector type V. Only the tiers' own files include this, each with a V that is private to it.
//
// V is a Lanes with all, fma, sum and look_up; decode<code>, which loads floats; fold, which finishes four dot
// products; and kTokens, the most tokens whose sums for four plain rows fit in its registers.
#pragma once

#include "cpu/float_cells.h"
#include "cpu/tiers.h"

namespace jmo {

template <class V>
class VectorKernels : public Kernels {
 public:
  VectorKernels(ProjectIntegers* integers, const Lookups& lookups) : integers_(integers), lookups_(lookups) {}

  void project(const Matrix& matrix, int first, int rows, const float* const* x, float* const* out,
               int tokens) const override {
    if (matrix.format.tiled) return FloatCells<V>::project(matrix, first, rows, x, out, tokens);
    with_dtype(matrix.format.dtype(), [&](auto dtype) {
      if (tokens == 1) return project_token<Code(dtype())>(matrix, first, rows, x[0], out[0]);
      project<Code(dtype())>(matrix, first, rows, x, out, tokens);
    });
  }

  void project_integers(const Matrix& matrix, int first, int rows, const Int8Cell* const* x, float* const* out,
                        int tokens) const override {
    integers_(matrix, first, rows, x, out, tokens, lookups_.of[int(matrix.format.code)]);
  }

  void quantize(const float* __restrict x, int columns, Int8Cell* __restrict to) const override {
    for (int block = 0; block < columns / kBlockColumns; ++block, x += kBlockColumns) {
      constexpr int kBlocks = kCellColumns / kBlockColumns;
      Int8Cell& cell = to[block / kBlocks];
      const int at = block % kBlocks;
      int32_t largest = 0, sum[2] = {};
#pragma GCC unroll 1
      for (int i = 0; i < kBlockColumns; ++i) largest = magnitude(x[i]) > largest ? magnitude(x[i]) : largest;
      const BlockScale scale(largest);
      int8_t* codes = cell.codes + at * kBlockColumns;
#pragma GCC unroll 1
      for (int i = 0; i < kBlockColumns; ++i) codes[i] = scale.code(x[i]);
      for (int half = 0; half < 2; ++half) {
#pragma GCC unroll 1
        for (int i = 0; i < kBlockColumns / 2; ++i) sum[half] += codes[half * kBlockColumns / 2 + i];
        cell.half_sums[2 * at + half] = sum[half];
      }
      cell.scales[at] = scale.scale, cell.sums[at] = sum[0] + sum[1];
    }
  }

  void activate(const Activation& activation, const float* gate, const float* up, float* __restrict out,
                int n) const override {
    // With the function as a constant, each loop has no branch and is vectorised.
    const auto as = [&](Activation::Function function) __attribute__((always_inline)) {
      if (activation.function != function) return;
      Activation apply = activation;
      apply.function = function;
      if (apply.gated) {
        for (int i = 0; i < n; ++i) out[i] = apply(gate[i], up[i]);
      } else {
        for (int i = 0; i < n; ++i) out[i] = apply.of(up[i]);
      }
    };
    using enum Activation::Function;
    as(kSigmoid), as(kRelu), as(kSquaredRelu), as(kGelu), as(kSoftCapped);
  }

  void accumulate(float weight, const float* y, float* __restrict sum, int n) const override {
    for (int i = 0; i < n; ++i) sum[i] = fmaf(weight, y[i], sum[i]);
  }

  void attend(const float* query, float scale, const KeysAndValues& cached, OnlineSoftmax& softmax) const override {
    with_dtype(cached.dtype, [&](auto dtype) { attend<Code(dtype())>(query, scale, cached, softmax); });
  }

 private:
  static constexpr int kRows = 4, kLine = 64, kPrefetchBytes = 2048;
  using Sums = float[kRows][kSums];
  using Floats = typename V::Floats;

  static void store(Floats values, float* to) { memcpy(to, &values, sizeof values); }

  template <Code kCode>
  static void project(const Matrix& matrix, int first, int rows, const float* const* x, float* const* out, int tokens) {
    const int last = first + rows - 1;
    for (int line = 0; line < kPrefetchBytes; line += kLine) __builtin_prefetch(matrix.row(first) + line, 0, 2);
    for (int done = 0, count; done < tokens; done += count) {
      const int tiles = (tokens - done + V::kTokens - 1) / V::kTokens;
      count = (tokens - done + tiles - 1) / tiles;
      for (int r = first; r <= last; r += kRows) {
        alignas(kLine) Sums sums[V::kTokens];
        const char* row[kRows];
        for (int i = 0; i < kRows; ++i) row[i] = matrix.row(r + i < last ? r + i : last);
        // The first tile of tokens brings the next rows in from memory, and the later ones find them in the cache.
        const char* next = done == 0 && r + 2 * kRows <= last + 1 ? matrix.row(r + kRows) : row[0];
        tile<kCode, V::kTokens>(row, next, matrix.columns, x + done, count, sums);
        for (int t = 0; t < count; ++t) {
          float* result = out[done + t] + (r - first);
          V::fold(sums[t], result);
          for (int i = 0; matrix.bias && i < kRows; ++i) result[i] += matrix.bias[r + i];
        }
      }
    }
  }

  template <Code kCode>
  static void attend(const float* query, float scale, const KeysAndValues& cached, OnlineSoftmax& softmax) {
    const auto [dtype, count, key_size, value_size, keys, values, biases] = cached;
    constexpr int kBytes = bits_of(kCode) / 8;
    const size_t stride = key_size * kBytes;
    float score[kPageTokens], peak = softmax.peak;
    for (int first = 0; first < count; first += kRows) {
      Floats sum[kRows];
      const char* key[kRows];
      for (int r = 0; r < kRows; ++r)
        sum[r] = Floats{}, key[r] = keys + (first + r < count ? first + r : first) * stride;
      for (int c = 0; c < key_size; c += V::kWidth) {
        const Floats part = load<Floats>(query + c);
#pragma GCC unroll 4
        for (int r = 0; r < kRows; ++r) sum[r] = V::fma(V::template decode<kCode>(key[r] + c * kBytes), part, sum[r]);
      }
      for (int r = 0; r < kRows; ++r) score[first + r] = V::sum(sum[r]) * scale;
    }
    for (int k = 0; biases && k < count; ++k) score[k] += biases[k];
    for (int k = 0; k < count; ++k) peak = score[k] > peak ? score[k] : peak;
    // exponential() never gives zero, and denormal products are slow. It would also swallow a NaN.
    for (int k = 0; k < count; ++k) {
      const float below = score[k] - peak, weight = exponential(below);
      score[k] = below != below ? below : below < -60 ? 0 : weight;
    }
    const float kept = softmax.peak - peak < -60 ? 0 : exponential(softmax.peak - peak);
    softmax.peak = peak;
    softmax.total *= kept;
    for (int k = 0; k < count; ++k) softmax.total += score[k];
    for (int c = 0; c < value_size; ++c) softmax.sums[c] *= kept;
    int c = 0;
    for (; c + 64 <= value_size; c += 64) weigh<kCode, 64>(score, count, values + c * kBytes, stride, softmax.sums + c);
    for (; c < value_size; c += 16) weigh<kCode, 16>(score, count, values + c * kBytes, stride, softmax.sums + c);
  }

  // sums[c] += weight[k] * values[k][c], for kColumns columns.
  template <Code kCode, int kColumns>
  static void weigh(const float* weight, int count, const char* values, size_t stride, float* sums) {
    constexpr int kVectors = kColumns / V::kWidth, kBytes = V::kWidth * bits_of(kCode) / 8;
    Floats sum[kVectors];
    for (int v = 0; v < kVectors; ++v) sum[v] = load<Floats>(sums + v * V::kWidth);
    for (int k = 0; k < count; ++k, values += stride) {
#pragma GCC unroll 16
      for (int v = 0; v < kVectors; ++v)
        sum[v] = V::fma(V::template decode<kCode>(values + v * kBytes), V::all(weight[k]), sum[v]);
    }
    for (int v = 0; v < kVectors; ++v) store(sum[v], sums + v * V::kWidth);
  }

  // One token: memory is the limit, and a core gets more of it from several places at once. So if the registers hold
  // the sums of four rows, each quarter of the rows is a stream.
  static constexpr int kStreams = V::kWidth == 16 ? kRows : 1, kAheadBytes = kPrefetchBytes / (kStreams > 1 ? 2 : 1);

  template <Code kCode>
  static void project_token(const Matrix& matrix, int first, int rows, const float* x, float* out) {
    const int steps = (rows + kRows - 1) / kRows;
    const auto index = [=](int step, int i) {
      const int r = kStreams > 1 ? i * steps + step : step * kRows + i;
      return r < rows ? r : rows - 1;
    };
    for (int line = 0; line < kAheadBytes; line += kLine) {
      for (int i = 0; i < kStreams; ++i) __builtin_prefetch(matrix.row(first + index(0, i)) + line, 0, 2);
    }
    for (int step = 0; step < steps; ++step) {
      alignas(kLine) Sums sums;
      const char* row[kRows];
      float result[kRows];
      for (int i = 0; i < kRows; ++i) row[i] = matrix.row(first + index(step, i));
      for (int i = 0; i < kRows; i += kStreams)
        stream<kCode>(row + i, matrix.row(first + rows), matrix.columns, x, sums + i);
      V::fold(sums, result);
      for (int i = 0; i < kRows; ++i) {
        const int r = index(step, i);
        out[r] = matrix.bias ? result[i] + matrix.bias[first + r] : result[i];
      }
    }
  }

  template <Code kCode>
  static void stream(const char* const* row, const char* end, int columns, const float* x, float (*sums)[kSums]) {
    constexpr int kVectors = kSums / V::kWidth, kBytes = bits_of(kCode) / 8;
    Floats sum[kStreams][kVectors] = {};
    for (int64_t k = 0; k < columns; k += kSums) {
      const int64_t ahead = k * kBytes + kAheadBytes;
      for (int line = 0; line < kSums * kBytes && row[kStreams - 1] + ahead < end; line += kLine) {
#pragma GCC unroll 4
        for (int s = 0; s < kStreams; ++s) __builtin_prefetch(row[s] + ahead + line, 0, 2);
      }
#pragma GCC unroll 16
      for (int i = 0; i < kStreams * kVectors; ++i) {
        const int s = i % kStreams, v = i / kStreams;
        const Floats weight = V::template decode<kCode>(row[s] + (k + v * V::kWidth) * kBytes);
        sum[s][v] = V::fma(weight, load<Floats>(x + k + v * V::kWidth), sum[s][v]);
      }
    }
#pragma GCC unroll 16
    for (int i = 0; i < kStreams * kVectors; ++i)
      store(sum[i / kVectors][i % kVectors], sums[i / kVectors] + i % kVectors * V::kWidth);
  }

  // Several tokens: arithmetic is the limit, so each pass keeps one vector of sums for every row and token.
  template <Code kCode, int kTokens>
  static void tile(const char* const* row, const char* next, int columns, const float* const* x, int count,
                   Sums* sums) {
    if constexpr (kTokens > 1) {
      if (count < kTokens) return tile<kCode, kTokens - 1>(row, next, columns, x, count, sums);
    }
    constexpr int kStep = kRows * V::kWidth * bits_of(kCode) / 8;
    for (int pass = 0; pass < kSums; pass += V::kWidth) {
      Floats sum[kTokens][kRows];
#pragma GCC unroll 32
      for (int i = 0; i < kTokens * kRows; ++i) sum[i / kRows][i % kRows] = Floats{};
      for (int64_t k = pass; k < columns; k += kSums, next += kStep) {
        for (int line = 0; line < kStep; line += kLine) __builtin_prefetch(next + line, 0, 2);
        Floats weight[kRows];
#pragma GCC unroll 4
        for (int r = 0; r < kRows; ++r) weight[r] = V::template decode<kCode>(row[r] + k * (bits_of(kCode) / 8));
#pragma GCC unroll 8
        for (int t = 0; t < kTokens; ++t) {
          const Floats value = load<Floats>(x[t] + k);
#pragma GCC unroll 4
          for (int r = 0; r < kRows; ++r) sum[t][r] = V::fma(weight[r], value, sum[t][r]);
        }
      }
#pragma GCC unroll 32
      for (int i = 0; i < kTokens * kRows; ++i) store(sum[i / kRows][i % kRows], sums[i / kRows][i % kRows] + pass);
    }
  }

  ProjectIntegers* const integers_;
  const Lookups lookups_;
};

}  // namespace jmo
