// A gated delta net for a chunk of prompts, in the WY form of ops/delta_chunk.py. Its blocks of 16 tokens are called
// runs here. Three kernels follow each other, and none starts early:
//  - prepare_runs does all that does not depend on the recurrent state, for every run in parallel;
//  - scan_runs carries the state from run to run, on the tensor cores;
//  - gate_reads norms and gates the outputs.
//
// Where each key column has its own decay (kByColumn), prepare_runs folds the decays into the queries and keys, and the
// Terms have none.
#include "cuda/chunk.h"
#include "cuda/quads.cuh"
#include "cuda/recurrence.cuh"
#include "workers/pages.h"

namespace jmo {
namespace {

constexpr int kSize = DeltaChunk::kSize, kRun = DeltaChunk::kRun, kSegmentRuns = kPageTokens / kRun;
constexpr int kPrepareThreads = kRun * kRun, kScanWarps = 2, kScanColumns = 16 * kScanWarps, kGateWarps = 4;
constexpr float kL2Epsilon = 1e-6f;
using Terms = DeltaChunk::Terms;

// How many of its segment's real tokens lie from this run's start on. It may be negative, or more than kRun.
__device__ __forceinline__ int real_tokens(const DeltaChunk& d, int run) {
  return d.counts[run / kSegmentRuns] - run % kSegmentRuns * kRun;
}

// One channel's convolution and SiLU for a run, with zeros for padding. Only a segment's first run reads the window of
// earlier inputs, so that run can also write the new window without a race. `column` is the channel's place in the
// window. A query's or a key's channel has `copies` there, one for each value head that shares it.
__device__ __forceinline__ void convolve(const DeltaChunk& d, int run, int channel, int column, int copies,
                                         float (&to)[kRun]) {
  const int segment = run / kSegmentRuns, first = run % kSegmentRuns * kRun, count = d.counts[segment];
  const int kept = d.taps - 1, window_columns = 3 * kSize * d.heads;
  const bool continues = d.continues[segment];
  const float* const own = d.projected + int64_t(segment) * kPageTokens * d.stride + channel;
  float* const window = d.window + size_t(segment) * kept * window_columns + column;
  const auto input = [&](int token) {
    if (token < -kept || token >= count) return 0.f;
    return token >= 0 || continues ? own[token * d.stride] : window[(token + kept) * window_columns];
  };
  float weight[kMostTaps], history[kMostTaps - 1 + kRun];
#pragma unroll
  for (int i = 0; i < kMostTaps; ++i) {
    const int tap = i - (kMostTaps - d.taps);
    weight[i] = tap < 0 ? 0 : read_as_float(d.dtype, d.convolution, channel * d.taps + tap);
  }
#pragma unroll
  for (int i = 0; i < kMostTaps - 1 + kRun; ++i) history[i] = input(first + i - (kMostTaps - 1));
#pragma unroll
  for (int t = 0; t < kRun; ++t) {
    float sum = 0;
#pragma unroll
    for (int i = 0; i < kMostTaps; ++i) sum = fmaf(history[t + i], weight[i], sum);
    to[t] = first + t < count ? sum * sigmoid(sum) : 0;
  }
  if (first) return;
  for (int entry = 0; entry < kept; ++entry) {  // In rising order, since an entry may read a later one.
    const float latest = input(count - kept + entry);
    for (int copy = 0; copy < copies; ++copy) window[entry * window_columns + copy * 3 * kSize] = latest;
  }
}

using Square = float[kRun][kRun];

// Computes one head's Terms from the products of the run's keys and queries. The whole warp calls it. Lanes s and s +
// 16 both take token s, and only the first writes. `lower` is shared memory of the warp's own.
__device__ __forceinline__ void write_terms(const DeltaChunk& d, int run, int head, const Square& key_key,
                                            const Square& query_key, Square& lower) {
  const int s = lane() % kRun;
  const bool real = s < real_tokens(d, run), writes = lane() < kRun;
  const float* const scalars =
      d.projected + size_t(run * kRun + s) * d.stride + d.channels() + (d.gates ? 0 : d.heads * kSize) + head;
  const float beta = real ? sigmoid(scalars[0]) : 0;
  float log_decay =
      real && !d.steps ? log_decay_of(scalars[d.heads] + d.step_bias[head], expf(d.log_rate[head]), 0) : 0;
#pragma unroll
  for (int distance = 1; distance < kRun; distance *= 2) {
    const float earlier = __shfl_up_sync(~0u, log_decay, distance, kRun);
    if (s >= distance) log_decay += earlier;
  }
  Terms& terms = d.terms[run * d.heads + head];
  __syncwarp();
#pragma unroll
  for (int t = 0; t < kRun; ++t) {
    const float until = __shfl_sync(~0u, log_decay, t), beta_of_t = __shfl_sync(~0u, beta, t);
    const float between = s <= t ? expf(until - log_decay) : 0;
    if (!writes) continue;
    lower[t][s] = beta_of_t * between * key_key[t][s];
    terms.overlap[t][s] = between * query_key[t][s];
    if (t == kRun - 1) terms.since_start[s] = expf(log_decay), terms.until_end[s] = between;
  }
  __syncwarp();
  // Column s of the inverse of I + L, where L is `lower` below its diagonal, by forward substitution.
  float inverse[kRun];
#pragma unroll
  for (int t = 0; t < kRun; ++t) {
    inverse[t] = t == s;
#pragma unroll
    for (int u = 0; u < t; ++u) inverse[t] = fmaf(-lower[t][u], inverse[u], inverse[t]);
    if (writes) terms.solve[t][s] = inverse[t] * beta;
  }
}

using Vectors = float[kRun][kSize + 4];

// The logarithm of one column's decay since the run's start, after each token.
__device__ __forceinline__ void add_up_decays(const DeltaChunk& d, int run, int head, int column, Vectors& elapsed) {
  const float rate = expf(d.log_rate[head]), bias = d.step_bias[head * kSize + column];
  const float* const steps = d.steps + (size_t(run) * kRun * d.heads + head) * kSize + column;
  const int real = real_tokens(d, run);
  float sum = 0;
#pragma unroll
  for (int t = 0; t < kRun; ++t) {
    if (t < real) sum += log_decay_of(steps[t * d.heads * kSize] + bias, rate, d.lower_bound);
    elapsed[t][column] = sum;
  }
}

// Writes the queries and keys decayed since the run's start, and DeltaChunk::decayed. A thread takes one column of the
// queries or of the keys.
__device__ __forceinline__ void write_decayed(const DeltaChunk& d, int run, int head, const Vectors (&vectors)[3]) {
  const Vectors& elapsed = vectors[2];
  const int is_key = threadIdx.x / kSize, column = threadIdx.x % kSize;
  float* const convolved = d.convolved + size_t(run) * kRun * d.channels() + (is_key * d.heads + head) * kSize + column;
  float* const decayed = d.decayed + (size_t(run) * d.heads + head) * (kRun + 1) * kSize + column;
  const float whole = elapsed[kRun - 1][column];
#pragma unroll
  for (int t = 0; t < kRun; ++t) {
    convolved[t * d.channels()] = vectors[is_key][t][column] * expf(elapsed[t][column]);
    if (is_key) decayed[t * kSize] = vectors[1][t][column] * expf(whole - elapsed[t][column]);
  }
  if (!is_key) decayed[kRun * kSize] = expf(whole);
}

// A block takes one run of one key head, and the value heads that share it. Between its barriers, a thread convolves
// one channel; a warp normalises one query or key; a thread takes the products of one pair of tokens; and a warp writes
// one value head's Terms.
template <bool kByColumn>
__global__ void __launch_bounds__(kPrepareThreads) prepare_runs(const __grid_constant__ DeltaChunk d) {
  static_assert(kPrepareThreads == 2 * kSize);
  __shared__ __align__(16) Vectors vectors[2 + kByColumn];  // queries, keys, and the logarithms of the decays
  __shared__ Square key_key, query_key, lower[kPrepareThreads / 32];
  const int key_head = blockIdx.x, run = blockIdx.y, sharing = d.heads / d.key_heads, first_head = key_head * sharing;
  if (real_tokens(d, run) <= 0) return;
  float* const convolved = d.convolved + size_t(run) * kRun * d.channels();

#pragma unroll 1
  for (int vector = threadIdx.x / kSize; vector < 2 + sharing; vector += 2) {
    const bool is_value = vector >= 2;
    const int within = threadIdx.x % kSize, head = first_head + max(vector - 2, 0);
    const int channel = (is_value ? d.value_channel(head) : (vector * d.key_heads + key_head) * kSize) + within;
    float own[kRun];
    convolve(d, run, channel, (3 * head + min(vector, 2)) * kSize + within, is_value ? 1 : sharing, own);
#pragma unroll
    for (int t = 0; t < kRun; ++t) {
      if (is_value) {
        convolved[t * d.channels() + channel] = own[t];
      } else {
        vectors[vector][t][within] = own[t];
      }
    }
  }
  if constexpr (kByColumn) {
    if (threadIdx.x >= kSize) add_up_decays(d, run, key_head, threadIdx.x - kSize, vectors[2]);
  }
  __syncthreads();

  const auto quads = [&](int is_key, int token) { return reinterpret_cast<float4*>(vectors[is_key][token]); };
  const auto dot = [](float4 a, float4 b, float sum) {
    return fmaf(a.w, b.w, fmaf(a.z, b.z, fmaf(a.y, b.y, fmaf(a.x, b.x, sum))));
  };
  for (int i = threadIdx.x / 32; i < 2 * kRun; i += kPrepareThreads / 32) {
    const int is_key = i / kRun, token = i % kRun;
    float4& own = quads(is_key, token)[lane()];
    own = scaled(rsqrtf(warp_sum(dot(own, own, 0)) + kL2Epsilon) * (is_key ? 1 : rsqrtf(kSize)), own);
    if constexpr (kByColumn) continue;
    reinterpret_cast<float4*>(convolved + token * d.channels() + (is_key * d.key_heads + key_head) * kSize)[lane()] =
        own;
  }
  __syncthreads();

  const int t = threadIdx.x / kRun, s = threadIdx.x % kRun;
  float with_key = 0, with_query = 0;
#pragma unroll 8
  for (int i = 0; i < kSize / 4; ++i) {
    float4 key = quads(1, s)[i];
    if constexpr (kByColumn) {
      const float4 until = quads(2, t)[i], since = quads(2, min(s, t))[i];
      key = {key.x * __expf(until.x - since.x), key.y * __expf(until.y - since.y), key.z * __expf(until.z - since.z),
             key.w * __expf(until.w - since.w)};
    }
    with_key = dot(quads(1, t)[i], key, with_key), with_query = dot(quads(0, t)[i], key, with_query);
  }
  if constexpr (kByColumn) write_decayed(d, run, key_head, vectors);
  key_key[t][s] = with_key, query_key[t][s] = with_query;
  __syncthreads();
  for (int warp = threadIdx.x / 32, own = warp; own < sharing; own += kPrepareThreads / 32)
    write_terms(d, run, first_head + own, key_key, query_key, lower[warp]);
}

// sum += a times b, in TF32, which truncates each float to 11 significant bits. `a` is 16 x 8, in the layout of mma's
// sums. `b` is 8 x 8, and a thread has its rows 2 * (lane % 4) and the next, in column lane / 4.
template <bool kInFloat32>
__device__ __forceinline__ void add_product(float (&sum)[4], const float (&a)[4], float2 b) {
  const auto add = [&](auto of_a, auto of_b) {
    mma_tf32(sum, {of_a(a[0]), of_a(a[2]), of_a(a[1]), of_a(a[3])}, of_b(b.x), of_b(b.y));
  };
  // Scales up by the mean loss of that truncation. Rounding properly takes several instructions, and adding half a unit
  // to the bits would lose a NaN.
  const auto unbiased = [](float value) { return to_bits(value * (1 + 0x1.7p-12f)); };
  if constexpr (kInFloat32) {  // 3xTF32: two more products add the bits that were truncated.
    const auto cut = [](float value) { return to_bits(value) & ~0x1fffu; };
    const auto rest = [&](float value) { return unbiased(value - from_bits(cut(value))); };
    add(rest, unbiased), add(cut, rest), add(cut, cut);
  } else {
    add(unbiased, unbiased);
  }
}

// The padding keeps most of a warp's reads in different banks.
struct Stage {
  float query[kRun][kSize + 8], key[kRun][kSize + 4], value[kRun][kScanColumns + 4];
  Terms terms;
};

// 16 value columns of a head's recurrent state, transposed, in one warp's registers: [8 key columns][mma's sums]. They
// evolve independently of the other value columns.
using Memory = float[kSize / 8][4];
// The same columns of a run's tokens: [8 tokens][as mma's sums].
using RunValues = float[kRun / 8][4];

// Moves a warp's part of the state over one run, and adds the run's outputs to `read`. `top` is the warp's first value
// column within the stage. `decayed` stays in global memory, since a stage has no room for it.
template <bool kInFloat32, bool kByColumn>
__device__ __forceinline__ void advance(const Stage& stage, const float* decayed, int top, Memory& memory,
                                        RunValues& read) {
  const int g = lane() / 4, pair = lane() % 4 * 2;
  const Terms& terms = stage.terms;
  const auto token = [&](int i) { return i / 4 * 8 + pair + i % 2; };
  const auto add_transposed = [&](RunValues& sums, const auto& values, const auto& matrix) {
#pragma unroll
    for (int i = 0; i < sizeof values / sizeof values[0] * 2; ++i)
      add_product<kInFloat32>(sums[i % 2], values[i / 2], load<float2>(&matrix[i % 2 * 8 + g][i / 2 * 8 + pair]));
  };
  RunValues errors = {}, corrections = {};
  add_transposed(errors, memory, stage.key);
  add_transposed(read, memory, stage.query);
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    float& error = errors[i / 4][i % 4];
    error = fmaf(-terms.since_start[token(i)], error, stage.value[token(i)][top + g + i / 2 % 2 * 8]);
    read[i / 4][i % 4] *= terms.since_start[token(i)];
  }
  add_transposed(corrections, errors, terms.solve);
  add_transposed(read, corrections, terms.overlap);
#pragma unroll
  for (int i = 0; i < 8; ++i) corrections[i / 4][i % 4] *= terms.until_end[token(i)];
#pragma unroll
  for (int i = 0; i < kSize / 2; ++i)
    memory[i / 4][i % 4] *= kByColumn ? decayed[kRun * kSize + token(i)] : terms.since_start[kRun - 1];
  const auto key = [&](int t, int column) { return kByColumn ? decayed[t * kSize + column] : stage.key[t][column]; };
#pragma unroll
  for (int i = 0; i < 2 * kSize / 8; ++i) {
    const int half = i / (kSize / 8), part = i % (kSize / 8), first = 8 * half + pair;
    add_product<kInFloat32>(memory[part], corrections[half], {key(first, 8 * part + g), key(first + 1, 8 * part + g)});
  }
}

// blockIdx.y picks a head, and blockIdx.x 32 of its value columns, 16 for each warp. The block goes through the chunk's
// real runs in order, and loads the next run's stage while it computes. It loads the state at a segment that does not
// continue the one before, and stores it after every segment. The outputs overwrite the values in `convolved`.
template <bool kInFloat32, bool kByColumn>
__global__ void __launch_bounds__(32 * kScanWarps) scan_runs(const __grid_constant__ DeltaChunk d) {
  __shared__ Stage stages[2];
  const int head = blockIdx.y, key_head = head / (d.heads / d.key_heads), runs = d.segments * kSegmentRuns;
  const int first_column = blockIdx.x * kScanColumns, top = threadIdx.x / 32 * 16;
  const auto next_real = [&](int run) {
    while (run < runs && real_tokens(d, run) <= 0) run = (run / kSegmentRuns + 1) * kSegmentRuns;
    return run;
  };
  const auto start_loading = [&](Stage& stage, int run) {
    const auto copy_rows = [&](auto& rows, int channel, int columns) {
      const float* const from = d.convolved + size_t(run) * kRun * d.channels() + channel;
#pragma unroll
      for (int turn = 0; turn < kRun * columns / (4 * 32 * kScanWarps); ++turn) {
        const int i = 4 * (turn * 32 * kScanWarps + threadIdx.x);
        copy_async(&rows[i / columns][i % columns], from + i / columns * d.channels() + i % columns, true);
      }
    };
    if (run < runs) {
      copy_rows(stage.query, key_head * kSize, kSize);
      copy_rows(stage.key, (d.key_heads + key_head) * kSize, kSize);
      copy_rows(stage.value, d.value_channel(head) + first_column, kScanColumns);
      const auto* const terms = reinterpret_cast<const uint4*>(d.terms + run * d.heads + head);
      for (int i = threadIdx.x; i < sizeof(Terms) / sizeof(uint4); i += 32 * kScanWarps)
        copy_async(reinterpret_cast<uint4*>(&stage.terms) + i, terms + i, true);
    }
    commit_copies();
  };
  // In an array of rows, the thread's value number i.
  const auto place = [&](int i, int stride) {
    return (i / 4 * 8 + lane() % 4 * 2 + i % 2) * stride + first_column + top + lane() / 4 + i / 2 % 2 * 8;
  };

  Memory memory = {};
  int run = next_real(0);
  start_loading(stages[0], run);
#pragma unroll 1
  for (int turn = 0, next; run < runs; run = next, ++turn) {
    start_loading(stages[1 - turn % 2], next = next_real(run + 1));
    const int segment = run / kSegmentRuns;
    float* const stored = d.memory + (size_t(segment) * d.heads + head) * kSize * kSize;
    if (run % kSegmentRuns == 0 && !d.continues[segment]) {
#pragma unroll
      for (int i = 0; i < kSize / 2; ++i) memory[i / 4][i % 4] = stored[place(i, kSize)];
    }
    await_earlier_copies();
    RunValues read = {};
    const float* const decayed = d.decayed + (size_t(run) * d.heads + head) * (kRun + 1) * kSize;
    advance<kInFloat32, kByColumn>(stages[turn % 2], decayed, top, memory, read);
    float* const values = d.convolved + size_t(run) * kRun * d.channels() + d.value_channel(head);
#pragma unroll
    for (int i = 0; i < 8; ++i) values[place(i, d.channels())] = read[i / 4][i % 4];
    __syncthreads();
    if (next / kSegmentRuns == segment) continue;
#pragma unroll
    for (int i = 0; i < kSize / 2; ++i) stored[place(i, kSize)] = memory[i / 4][i % 4];
  }
}

// The RMS norm and the gate of the output. A warp takes one head of one token.
__global__ void __launch_bounds__(32 * kGateWarps) gate_reads(const __grid_constant__ DeltaChunk d) {
  const int head = blockIdx.x * kGateWarps + threadIdx.x / 32, column = head * kSize + 4 * lane();
  const size_t token = blockIdx.y;
  if (head >= d.heads || token % kPageTokens >= d.counts[token / kPageTokens]) return;
  auto read = load<Several<float, 4>>(d.convolved + token * d.channels() + d.value_channel(0) + column);
  const float* const gates =
      d.gates ? d.gates + token * d.heads * kSize : d.projected + token * d.stride + d.channels();
  float squares = 0;
#pragma unroll
  for (const float value : read.at) squares = fmaf(value, value, squares);
  const float scale = rsqrtf(warp_sum(squares) / kSize + d.epsilon);
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const float gate = gates[column + i];
    read.at[i] *= scale * read_as_float(d.dtype, d.norm, 4 * lane() + i) * (d.sigmoid_gate ? 1 : gate) * sigmoid(gate);
  }
  write_quad(d.dtype, d.output, token * d.heads * kSize + column, read.at);
}

}  // namespace

void launch_delta_chunk(const DeltaChunk& d, Queue queue) {
  check_taps(d.taps);
  const int tokens = d.segments * kPageTokens;
  if (d.steps && d.key_heads != d.heads) throw Error("a delta net with a decay for each column takes no shared keys");
  Launch{dim3(d.key_heads, tokens / kRun), kPrepareThreads, queue.stream}(
      d.steps ? prepare_runs<true> : prepare_runs<false>, d);
  const Launch scan{dim3(kSize / kScanColumns, d.heads), 32 * kScanWarps, queue.stream};
  if (d.dtype == DType::kFloat32) {
    scan(d.steps ? scan_runs<true, true> : scan_runs<true, false>, d);
  } else {
    scan(d.steps ? scan_runs<false, true> : scan_runs<false, false>, d);
  }
  Launch{dim3((d.heads + kGateWarps - 1) / kGateWarps, tokens), 32 * kGateWarps, queue.stream}(gate_reads, d);
}

}  // namespace jmo
