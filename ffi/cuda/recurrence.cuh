// What the kernels of the delta net and of Mamba share.
#pragma once

#include "base/arithmetic.h"
#include "base/error.h"

namespace jmo {

__device__ __forceinline__ float sigmoid(float x) { return 1 / (1 + expf(-x)); }
__device__ __forceinline__ float softplus(float x) { return fmaxf(x, 0) + log1pf(expf(-fabsf(x))); }
__device__ __forceinline__ float4 scaled(float s, float4 a) { return {s * a.x, s * a.y, s * a.z, s * a.w}; }
__device__ __forceinline__ float4 plus(float s, float4 a, float4 b) {
  return {fmaf(s, a.x, b.x), fmaf(s, a.y, b.y), fmaf(s, a.z, b.z), fmaf(s, a.w, b.w)};
}

// The logarithm of a delta net's decay for one token. A `lower_bound` of zero means none.
__device__ __forceinline__ float log_decay_of(float time_step, float rate, float lower_bound) {
  return lower_bound ? lower_bound * sigmoid(rate * time_step) : -rate * softplus(time_step);
}

constexpr int kMostTaps = 4;

inline void check_taps(int taps) {
  if (taps < 2 || taps > kMostTaps) throw Error("a decode step's kernel takes no convolution of ", taps, " taps");
}

// One channel's causal convolution, and the SiLU after it. The constructor loads the window of earlier inputs and the
// weights, so it may run before await_previous().
template <DType kDType>
class Convolution {
 public:
  // The window's entries lie `stride` apart, and no other thread may read them.
  __device__ __forceinline__ Convolution(float* window, int stride, const void* weights, int channel, int taps)
      : window_(window), stride_(stride), first_(kMostTaps - taps) {
#pragma unroll
    for (int tap = 0; tap < kMostTaps; ++tap) {
      if (tap < kLast) history_[tap] = window[max(tap - first_, 0) * stride];
      weight_[tap] = read_as_float(kDType, weights, channel * taps + max(tap - first_, 0));
    }
  }

  // Returns the output for the next input, and slides the window in registers. store() writes the window back.
  __device__ __forceinline__ float operator()(float latest, float bias = 0) {
    float sum = bias;
#pragma unroll
    for (int tap = 0; tap < kMostTaps; ++tap) {
      const float value = tap == kLast ? latest : history_[tap];
      if (tap >= first_) sum = fmaf(value, weight_[tap], sum);
      if (tap) history_[tap - 1] = value;
    }
    return sum * sigmoid(sum);
  }

  __device__ __forceinline__ void store() const {
#pragma unroll
    for (int tap = 0; tap < kLast; ++tap) {
      if (tap >= first_) window_[(tap - first_) * stride_] = history_[tap];
    }
  }

 private:
  static constexpr int kLast = kMostTaps - 1;

  float* const window_;
  const int stride_, first_;  // A shorter convolution has the last taps.
  float history_[kLast], weight_[kMostTaps];
};

}  // namespace jmo
