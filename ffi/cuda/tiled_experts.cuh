// The launch of one of the kernels of cuda/expert_projections.cuh.
#pragma once

#include "cuda/kernels.h"
#include "cuda/tile_product.cuh"

namespace jmo {

// How an expert meets its tokens.
enum class Meeting { kOneToken, kInTurn, kAtOnce };

// A kernel has code for every format and is slow to compile, so each has a file of its own.
template <bool kIsDown, Meeting kMeeting>
void launch_projection(const Batch& batch, const Division& division, dim3 blocks, Queue queue);

}  // namespace jmo
