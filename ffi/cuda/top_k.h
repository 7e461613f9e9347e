// The router's choice. XLA sorts whole rows for this, which at one token costs as much as the experts do.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>

namespace jmo {

// For each of `rows` rows of up to 1,024 scores: the ids of the k <= 32 largest, best first, with ties going to the
// lower id; and a softmax over those k.
void launch_top_k(const float* scores, int rows, int columns, int k, int32_t* ids, float* softmax, cudaStream_t stream);

}  // namespace jmo
