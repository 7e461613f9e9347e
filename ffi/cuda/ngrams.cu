// The n-gram embeddings of a decode step: their rows from the host, and their way into the residual streams.
#include "cuda/recurrence.cuh"
#include "cuda/streams.cuh"
#include "store/ngram_lookup.h"

namespace jmo {
namespace {

constexpr int kThreads = 256;
constexpr float kLeastScore = 1e-6f;  // whose root is taken

// A copy engine could be busy with swaps, so a kernel moves these few bytes.
__global__ void copy_halves(const uint16_t* from, uint16_t* to, int count) {
  release_next();
  await_previous();
  if (const int index = blockIdx.x * kThreads + threadIdx.x; index < count) to[index] = __ldcv(from + index);
}

// A block takes kThreads columns of one stream. Each finds that stream's gate for itself.
__global__ void __launch_bounds__(kThreads) add_ngrams(const __grid_constant__ NgramStep a) {
  __shared__ float own_total[kThreads];
  release_next();
  const Streams& s = a.streams;
  const int token = blockIdx.z, stream = blockIdx.y, first = blockIdx.x * kThreads, column = first + threadIdx.x;
  const int state = a.rows[token], width = s.count * s.hidden, channel = stream * s.hidden + column;
  const int length = (a.taps - 1) * a.dilation;
  float* const window = a.window + size_t(max(state, 0)) * length * width + channel;
  const bool is_real = column < s.hidden;

  // All that the convolution needs of earlier tokens is there already.
  float convolved = 0, last_tap = 0, scale = 0;
  if (is_real && state >= 0) {
    for (int tap = 0; tap < a.taps - 1; ++tap) {
      const float weight = read_as_float(s.dtype, a.convolution, channel * a.taps + tap);
      convolved = fmaf(window[size_t(tap) * a.dilation * width], weight, convolved);
    }
    last_tap = read_as_float(s.dtype, a.convolution, (channel + 1) * a.taps - 1);
    scale = read_as_float(s.dtype, a.convolution_norm, channel) + 1;
    for (int at = 1; at < length; ++at) window[size_t(at - 1) * width] = window[size_t(at) * width];
  }
  await_previous();

  const float *const keys = a.projected + size_t(token) * a.stride + stream * s.hidden, *const values =
                                                                                            a.projected +
                                                                                            size_t(token) * a.stride +
                                                                                            width;
  enum { kProducts, kKeys, kQueries, kValues };
  float sums[4] = {};
  for (int at = 8 * threadIdx.x; at < s.hidden; at += 8 * kThreads) {
    const Eight total = read_total(s, token, stream, at);
    const Eight key = Eight::read(DType::kFloat32, keys, at), value = Eight::read(DType::kFloat32, values, at);
    const Eight key_scale = Eight::read(s.dtype, a.key_norm, stream * s.hidden + at),
                query_scale = Eight::read(s.dtype, a.query_norm, stream * s.hidden + at);
    sums[kKeys] += key.dot(key), sums[kQueries] += total.dot(total), sums[kValues] += value.dot(value);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      sums[kProducts] += key.at[i] * (key_scale.at[i] + 1) * total.at[i] * (query_scale.at[i] + 1);
      if (at >= first && at < first + kThreads) own_total[at - first + i] = total.at[i];
    }
  }
  block_sums(sums);
  if (!is_real) return;

  const auto gain = [&](float squares) { return rsqrtf(squares / s.hidden + a.epsilon); };
  const float score = sums[kProducts] * gain(sums[kKeys]) * gain(sums[kQueries]) * rsqrtf(s.hidden);
  const float gate =
      sigmoid(score == 0 ? 0 : copysignf(sqrtf(fabsf(score) < kLeastScore ? kLeastScore : fabsf(score)), score));
  const float gated = gate * values[column], latest = gated * gain(gate * gate * sums[kValues]) * scale;
  convolved = fmaf(latest, last_tap, convolved);
  if (state >= 0 && length) window[size_t(length - 1) * width] = latest;
  a.total[size_t(token) * width + channel] =
      state < 0 ? 0 : own_total[threadIdx.x] + gated + convolved * sigmoid(convolved);
}

void launch_copy(const void* from, void* to, size_t bytes, Queue queue) {
  const int count = bytes / sizeof(uint16_t);
  Launch{dim3((count + kThreads - 1) / kThreads), kThreads, queue}(copy_halves, static_cast<const uint16_t*>(from),
                                                                   static_cast<uint16_t*>(to), count);
}

}  // namespace

void launch_ngram_rows(const NgramRows& a, Queue queue) {
  const NgramLookup& lookup = a.lookup;
  void* const request = lookup.request(a.count, a.dtype);
  launch_copy(a.ngrams, lookup.ids_for_device(), a.count * lookup.table.order() * sizeof(int32_t), queue);
  check(cudaLaunchHostFunc(queue.stream, NgramLookup::answer, request), "queueing a lookup of n-grams");
  launch_copy(lookup.rows_for_device(), a.rows, size_t(a.count) * lookup.table.width() * size_of(a.dtype),
              queue.stream);
}

void launch_ngram_step(const NgramStep& a, Queue queue) {
  const Streams& s = a.streams;
  if (s.hidden % 8 || a.stride % 4) throw Error("the n-grams' kernel takes no streams of ", s.hidden, " columns");
  Launch{dim3((s.hidden + kThreads - 1) / kThreads, s.count, s.tokens), kThreads, queue}(add_ngrams, a);
}

}  // namespace jmo
