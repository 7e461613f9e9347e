// The n-gram embeddings of a decode step: their rows from the host, and their way into the residual streams.
#include "cuda/kernels.h"
#include "cuda/recurrence.cuh"
#include "cuda/streams.cuh"
#include "protocol/captured.h"
#include "store/ngram_lookup.h"

namespace jmo {
namespace {

constexpr int kThreads = 256;
constexpr float kLeastScore = 1e-6f;  // whose root is taken

__device__ __forceinline__ Reply await_rows(const View& view, const NgramMailbox& mailbox, uint64_t request,
                                            uint64_t patience_ns) {
  return await_host(Block{}, view, Block{}.now(), patience_ns, [&]() -> Reply {
    if (atomic::load_from_host(mailbox.reply) != request) return {Answer::kLate};  // Pairs with NgramLookup::reply.
    if (atomic::peek(mailbox.failed)) return fail_pool(view, kWorkerThrew), Reply{Answer::kFailed};
    return {Answer::kCame};
  });
}

// One block posts the ids to a mailbox in pinned memory, waits for a CPU worker's reply, and copies the `bytes` of rows
// that it wrote. On a failed pool it writes NaN. Only the host can read the table, so under a watchdog the kernel
// cannot take over. It is then launched twice: once to post, and after the gate to copy.
__global__ void __launch_bounds__(kThreads)
    fetch_rows(const __grid_constant__ View view, NgramMailbox* mailbox, const int32_t* ids, int count, int order,
               DType dtype, char* to, int bytes, bool posts, bool copies) {
  __shared__ bool healthy;
  if (copies) release_next();
  await_previous();
  if (threadIdx.x == 0) healthy = atomic::load(view.control->status) == kHealthy;
  __syncthreads();
  const bool was_healthy = healthy;
  for (int i = threadIdx.x; posts && was_healthy && i < count * order; i += kThreads) mailbox->ids()[i] = ids[i];
  __syncthreads();
  if (threadIdx.x == 0 && was_healthy) {
    const uint64_t request = atomic::load_from_host(mailbox->request) + posts;
    if (posts) {
      mailbox->count = count, mailbox->dtype = dtype;
      atomic::fence_for_host();  // Covers the whole block's writes. Pairs with NgramLookup::is_asked.
      atomic::store(mailbox->request, request);
    }
    const Reply reply = await_rows(view, *mailbox, request, copies ? 0 : view.patience_ns);
    close_gate_if_late(view, reply);
    healthy = reply.answer == Answer::kCame;
  }
  if (!copies) return;
  __syncthreads();
  const auto copy = [&]<class Word>(int first, int end, Word nan) {
#pragma unroll 4
    for (int i = first / sizeof(Word) + threadIdx.x; i < end / sizeof(Word); i += kThreads)
      reinterpret_cast<Word*>(to)[i] = healthy ? __ldcv(reinterpret_cast<Word*>(mailbox->rows(order)) + i) : nan;
  };
  copy(0, bytes, uint4{~0u, ~0u, ~0u, ~0u});
  copy(bytes / sizeof(uint4) * sizeof(uint4), bytes, uint16_t{0xffff});
}

// Adds the gated embedding and its convolution to the streams. A block takes kThreads columns of one stream of one
// sequence, and goes through that sequence's entries in order. A stream's gate depends on all its columns, so each
// block computes that gate for itself.
__global__ void __launch_bounds__(kThreads) add_ngrams(const __grid_constant__ NgramStep a) {
  __shared__ float own_total[kThreads];
  release_next();
  const Streams& s = a.streams;
  const int stream = blockIdx.y, first = blockIdx.x * kThreads, column = first + threadIdx.x;
  const int state = a.rows[blockIdx.z], width = s.count * s.hidden, channel = stream * s.hidden + column;
  const StepEntry entry = a.drafts.entry(blockIdx.z);
  if (entry.offset) return;  // The blocks of its sequence's first entry take it.
  const int length = (a.taps - 1) * a.dilation;
  float* const window = a.window + size_t(max(state, 0)) * length * width + channel;
  const bool is_real = column < s.hidden, has_state = is_real && state >= 0;

  // The convolution's earlier inputs, oldest first: those in the window, and then those of the drafts.
  const auto earlier = [&](int at) {
    return at < length ? window + size_t(at) * width : a.drafts.kept(state, at - length) + channel;
  };
  const auto convolve_earlier = [&](int skipped) {
    float sum = 0;
    for (int tap = 0; tap < a.taps - 1; ++tap) {
      const float weight = read_as_float(s.dtype, a.convolution, channel * a.taps + tap);
      sum = fmaf(*earlier(skipped + tap * a.dilation), weight, sum);
    }
    return sum;
  };

  // The earlier taps depend only on state, so they are summed, and the window is moved on, before the wait.
  float convolved = 0, last_tap = 0, scale = 0;
  if (has_state) {
    convolved = convolve_earlier(entry.accepted);
    last_tap = read_as_float(s.dtype, a.convolution, (channel + 1) * a.taps - 1);
    scale = read_as_float(s.dtype, a.convolution_norm, channel) + 1;
    for (int at = 1; at < length; ++at) *earlier(at - 1) = *earlier(at + entry.accepted);
  }
  await_previous();

#pragma unroll 1
  for (int offset = 0; offset <= entry.following; ++offset) {
    if (offset) __syncthreads();  // Others may still be reading own_total.
    if (offset && has_state) convolved = convolve_earlier(offset - 1);
    const int token = blockIdx.z + offset;
    const float* const keys = a.projected + size_t(token) * a.stride + stream * s.hidden;
    const float* const values = a.projected + size_t(token) * a.stride + width;
    enum { kProducts, kKeys, kQueries, kValues };
    float sums[4] = {};
    for (int at = 8 * threadIdx.x; at < s.hidden; at += 8 * kThreads) {
      const Eight total = read_total(s, s.dtype, token, stream, at);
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
    if (!is_real) continue;

    const auto gain = [&](float squares) { return rsqrtf(squares / s.hidden + a.epsilon); };
    const float score = sums[kProducts] * gain(sums[kKeys]) * gain(sums[kQueries]) * rsqrtf(s.hidden);
    const float gate =
        sigmoid(score == 0 ? 0 : copysignf(sqrtf(fabsf(score) < kLeastScore ? kLeastScore : fabsf(score)), score));
    const float gated = gate * values[column], latest = gated * gain(gate * gate * sums[kValues]) * scale;
    convolved = fmaf(latest, last_tap, convolved);
    if (has_state && length) *earlier(length - 1 + offset) = latest;
    a.total[size_t(token) * width + channel] =
        state < 0 ? 0 : own_total[threadIdx.x] + gated + convolved * sigmoid(convolved);
  }
}

}  // namespace

void launch_ngram_rows(const NgramRows& a, const View& view, Queue queue) {
  if (a.count > kExactTokens) throw Error("a step looks up at most ", kExactTokens, " n-grams, and not ", a.count);
  const NgramTable& table = a.lookup.table;
  const auto launch = [&](Queue own, bool posts, bool copies) {
    Launch{1, kThreads, own}(fetch_rows, view.for_device(), a.lookup.mailbox_for_device(), a.ngrams, a.count,
                             table.order(), a.dtype, static_cast<char*>(a.rows), int(a.bytes()), posts, copies);
  };
  if (!view.patience_ns) return launch(queue, true, true);
  launch(queue, true, false);
  launch_wait_at_gate(view.gate, queue.stream);
  launch(queue.stream, false, true);
}

void launch_ngram_step(const NgramStep& a, Queue queue) {
  const Streams& s = a.streams;
  if (s.hidden % 8 || a.stride % 4) throw Error("the n-grams' kernel takes no streams of ", s.hidden, " columns");
  check_drafts(a.drafts, s.count * s.hidden);
  Launch{dim3((s.hidden + kThreads - 1) / kThreads, s.count, s.tokens), kThreads, queue}(add_ngrams, a);
}

}  // namespace jmo
