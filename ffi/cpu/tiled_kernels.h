// The kernels, over a vector type V. Only the tiers' own files include this, each with a V that is private to it.
//
// V has kWidth floats; zero, all, load, store, fma and sum; decode<format>, which loads weights; fold, which finishes
// four dot products; and kTokens, the most tokens whose sums for four rows fit in its registers.
#pragma once

#include "cpu/tiers.h"

namespace jmo {

template <class V>
class TiledKernels : public Kernels {
 public:
  void project(const Matrix& matrix, int first, int rows, const float* const* x, float* const* out,
               int tokens) const override {
    with_format(matrix.format, [&](auto format) { project<format()>(matrix, first, rows, x, out, tokens); });
  }

  void activate(const Activation& activation, const float* gate, const float* up, float* __restrict out,
                int n) const override {
    const Activation apply = activation;
    for (int i = 0; i < n; ++i) out[i] = apply(gate[i], up[i]);
  }

  void accumulate(float weight, const float* y, float* __restrict sum, int n) const override {
    for (int i = 0; i < n; ++i) sum[i] = fmaf(weight, y[i], sum[i]);
  }

  void attend(const Attention& attention, const float* query, const char* keys, const char* values, int count,
              OnlineSoftmax& softmax) const override {
    with_dtype(attention.dtype,
               [&](auto dtype) { attend<Format(dtype())>(attention, query, keys, values, count, softmax); });
  }

 private:
  static constexpr int kRows = 4, kLine = 64, kPrefetchBytes = 2048;
  using Sums = float[kRows][kSums];

  template <Format kFormat>
  static void project(const Matrix& matrix, int first, int rows, const float* const* x, float* const* out, int tokens) {
    const int last = first + rows - 1;
    const char* const end = matrix.row(last + 1).codes;
    for (const char *line = matrix.row(first).codes, *stop = line + kPrefetchBytes; line < stop; line += kLine) {
      __builtin_prefetch(line, 0, 2);
    }
    for (int done = 0, count; done < tokens; done += count) {
      const int tiles = (tokens - done + V::kTokens - 1) / V::kTokens;
      count = (tokens - done + tiles - 1) / tiles;
      for (int r = first; r <= last; r += kRows) {
        alignas(kLine) Sums sums[V::kTokens];
        Row row[kRows];
        for (int i = 0; i < kRows; ++i) row[i] = matrix.row(r + i < last ? r + i : last);
        if (tokens == 1) {
          for (int i = 0; i < kRows; ++i) stream<kFormat>(row[i], end, matrix.columns, x[0], sums[0][i]);
        } else {
          // The first tile of tokens brings the next rows in from memory, and the later ones find them in the cache.
          const char* next = done == 0 && r + 2 * kRows <= last + 1 ? matrix.row(r + kRows).codes : row[0].codes;
          tile<kFormat, V::kTokens>(row, next, matrix.columns, x + done, count, sums);
        }
        for (int t = 0; t < count; ++t) {
          float* result = out[done + t] + (r - first);
          V::fold(sums[t], result);
          for (int i = 0; matrix.bias && i < kRows; ++i) result[i] += matrix.bias[r + i];
        }
      }
    }
  }

  template <Format kFormat>
  static void attend(const Attention& attention, const float* query, const char* keys, const char* values, int count,
                     OnlineSoftmax& softmax) {
    constexpr int kBytes = encoding(kFormat).bits / 8;
    const size_t stride = attention.key_size * kBytes;
    float score[kPageTokens], peak = softmax.peak;
    for (int first = 0; first < count; first += kRows) {
      V sum[kRows];
      const char* key[kRows];
      for (int r = 0; r < kRows; ++r)
        sum[r] = V::zero(), key[r] = keys + (first + r < count ? first + r : first) * stride;
      for (int c = 0; c < attention.key_size; c += V::kWidth) {
        const V part = V::load(query + c);
#pragma GCC unroll 4
        for (int r = 0; r < kRows; ++r)
          sum[r] = V::fma(V::template decode<kFormat>(key[r] + c * kBytes, 1), part, sum[r]);
      }
      for (int r = 0; r < kRows; ++r) score[first + r] = sum[r].sum() * attention.scale;
    }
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
    for (int c = 0; c < attention.value_size; ++c) softmax.sums[c] *= kept;
    int c = 0;
    for (; c + 64 <= attention.value_size; c += 64)
      weigh<kFormat, 64>(score, count, values + c * kBytes, stride, softmax.sums + c);
    for (; c < attention.value_size; c += 16)
      weigh<kFormat, 16>(score, count, values + c * kBytes, stride, softmax.sums + c);
  }

  // sums[c] += weight[k] * values[k][c], for kColumns columns.
  template <Format kFormat, int kColumns>
  static void weigh(const float* weight, int count, const char* values, size_t stride, float* sums) {
    constexpr int kVectors = kColumns / V::kWidth, kBytes = V::kWidth * encoding(kFormat).bits / 8;
    V sum[kVectors];
    for (int v = 0; v < kVectors; ++v) sum[v] = V::load(sums + v * V::kWidth);
    for (int k = 0; k < count; ++k, values += stride) {
#pragma GCC unroll 16
      for (int v = 0; v < kVectors; ++v)
        sum[v] = V::fma(V::template decode<kFormat>(values + v * kBytes, 1), V::all(weight[k]), sum[v]);
    }
    for (int v = 0; v < kVectors; ++v) sum[v].store(sums + v * V::kWidth);
  }

  // One token: memory is the limit, so each row is read straight through.
  template <Format kFormat>
  static void stream(Row row, const char* end, int columns, const float* x, float* sums) {
    constexpr int kVectors = kSums / V::kWidth, kBits = encoding(kFormat).bits;
    constexpr size_t kBlock = encoding(kFormat).block_columns, kSpan = 4096;
    V sum[kVectors];
    for (V& v : sum) v = V::zero();
    for (size_t start = 0; start < size_t(columns); start += kSpan) {
      const size_t span = columns - start < kSpan ? columns - start : kSpan;
      // Widened together, so that the loop below takes them from memory and keeps its vector ports for the weights.
      float scale[kSpan / kBlock];
      for (size_t b = 0; is_packed(kFormat) && b < (span + kBlock - 1) / kBlock; ++b)
        scale[b] = row.scale<kFormat>(start / kBlock + b);
      for (size_t k = 0; k < span; k += kSums) {
        const char* codes = row.codes_at<kFormat>(start + k);
        for (int line = 0; line < kSums * kBits / 8 && codes + kPrefetchBytes < end; line += kLine) {
          __builtin_prefetch(codes + kPrefetchBytes + line, 0, 2);
        }
#pragma GCC unroll 16
        for (int v = 0; v < kVectors; ++v) {
          const float factor = is_packed(kFormat) ? scale[k / kBlock + v * V::kWidth / kBlock] : 1;
          const V weight = V::template decode<kFormat>(codes + v * V::kWidth * kBits / 8, factor);
          sum[v] = V::fma(weight, V::load(x + start + k + v * V::kWidth), sum[v]);
        }
      }
    }
    for (int v = 0; v < kVectors; ++v) sum[v].store(sums + v * V::kWidth);
  }

  // Several tokens: arithmetic is the limit, so each pass keeps one vector of sums for every row and token.
  template <Format kFormat, int kTokens>
  static void tile(const Row* row, const char* next, int columns, const float* const* x, int count, Sums* sums) {
    if constexpr (kTokens > 1) {
      if (count < kTokens) return tile<kFormat, kTokens - 1>(row, next, columns, x, count, sums);
    }
    constexpr int kStep = kRows * V::kWidth * encoding(kFormat).bits / 8;
    for (int pass = 0; pass < kSums; pass += V::kWidth) {
      V sum[kTokens][kRows];
#pragma GCC unroll 32
      for (int i = 0; i < kTokens * kRows; ++i) sum[i / kRows][i % kRows] = V::zero();
      for (int64_t k = pass; k < columns; k += kSums, next += kStep) {
        for (int line = 0; line < kStep; line += kLine) __builtin_prefetch(next + line, 0, 2);
        V weight[kRows];
#pragma GCC unroll 4
        for (int r = 0; r < kRows; ++r) {
          weight[r] =
              V::template decode<kFormat>(row[r].codes_at<kFormat>(k), row[r].scale<kFormat>(row[r].block<kFormat>(k)));
        }
#pragma GCC unroll 8
        for (int t = 0; t < kTokens; ++t) {
          const V value = V::load(x[t] + k);
#pragma GCC unroll 4
          for (int r = 0; r < kRows; ++r) sum[t][r] = V::fma(weight[r], value, sum[t][r]);
        }
      }
#pragma GCC unroll 32
      for (int i = 0; i < kTokens * kRows; ++i) sum[i / kRows][i % kRows].store(sums[i / kRows][i % kRows] + pass);
    }
  }
};

}  // namespace jmo
