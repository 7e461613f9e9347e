// A causal convolution of a few taps, added to its own input, for a decode step. See ops/short_convolution.py.
#include "cuda/looped.h"

namespace jmo {
namespace {

constexpr int kThreads = 128, kMostTaps = ShortConvolution::kMostTaps;

// A thread takes one channel of one token. It reads its sequence's earlier tokens of this step from x, and older ones
// from the ring. The ring is long enough that no token of this step overwrites those, so blocks need no order among
// them.
__global__ void __launch_bounds__(kThreads) convolve(const __grid_constant__ ShortConvolution c) {
  release_next();
  const int token = blockIdx.y, channel = blockIdx.x * kThreads + threadIdx.x;
  if (channel >= c.channels) return await_previous();
  const int row = c.rows[token], position = c.positions[token];
  float* const ring = c.ring + size_t(max(row, 0)) * c.places * c.channels + channel;
  float taps[kMostTaps] = {}, inputs[kMostTaps] = {};
  bool is_in_step[kMostTaps] = {};
#pragma unroll
  for (int lag = 0; lag < kMostTaps; ++lag) {
    if (row < 0 || lag >= c.taps || lag > position) continue;
    taps[lag] = c.kernel[c.heads ? lag * c.channels + channel : (channel + 1) * c.taps - 1 - lag];
    is_in_step[lag] = lag <= token && c.rows[token - lag] == row;
    if (!is_in_step[lag]) inputs[lag] = ring[(position - lag) % c.places * c.channels];
  }
  await_previous();
  const int own_taps = c.heads ? token * c.stride + c.channels + channel / (c.channels / c.heads) * c.taps : 0;
#pragma unroll
  for (int lag = 0; lag < kMostTaps; ++lag) {
    if (is_in_step[lag]) inputs[lag] = read_as_float(c.dtype, c.x, (token - lag) * c.stride + channel);
    if (c.heads && row >= 0 && lag < c.taps) taps[lag] += read_as_float(c.dtype, c.x, own_taps + lag);
  }
  float total = inputs[0];
#pragma unroll
  for (int lag = 0; lag < kMostTaps; ++lag) total = fmaf(inputs[lag], taps[lag], total);
  c.y[token * c.channels + channel] = total * c.gain;
  if (row >= 0) ring[position % c.places * c.channels] = inputs[0];
}

}  // namespace

void launch_short_convolution(const ShortConvolution& c, Queue queue) {
  if (c.taps > kMostTaps) throw Error("a decode step's kernel takes no convolution of ", c.taps, " taps");
  Launch{dim3((c.channels + kThreads - 1) / kThreads, c.tokens), kThreads, queue}(convolve, c);
}

}  // namespace jmo
