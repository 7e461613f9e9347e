// Reads the residual streams of cuda/streams.h.
#pragma once

#include "cuda/eights.cuh"
#include "cuda/streams.h"

namespace jmo {

// Eight columns of one stream, with the pending terms added.
__device__ __forceinline__ Eight read_total(const Streams& s, DType dtype, int token, int stream, int column) {
  const size_t row = size_t(token) * s.count + stream, at = size_t(token) * s.hidden + column;
  // For an absent array, x is loaded and ignored. A branch would stop the loads from being issued together.
  Eight x = Eight::read(DType::kFloat32, s.x, row * s.hidden + column);
  const Eight wide = Eight::read(DType::kFloat32, s.wide ? s.wide : s.x, at);
  const float gate = (s.gates ? s.gates : s.x)[row];
  const Eight narrow = Eight::read(dtype, s.narrow ? s.narrow : s.x, at);
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    if (s.gates) x.at[i] += gate * ((s.wide ? wide.at[i] : 0) + (s.narrow ? narrow.at[i] : 0));
  }
  return x;
}

}  // namespace jmo
