// The launch of one of the kernels of cuda/expert_projections.cuh.
#pragma once

#include "cuda/kernels.h"
#include "cuda/tile_product.cuh"

namespace jmo {

// A kernel has code for every format and is slow to compile, so each of the four has a file of its own.
template <bool kIsDown, bool kOneToken>
void launch_projection(const Batch& batch, const Division& division, dim3 blocks, Queue queue);

}  // namespace jmo
