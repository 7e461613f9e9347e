// Runs a chain on a GPU.
#pragma once

#include <cuda_runtime.h>

#include "handlers/chain.h"

namespace jmo {

// The first kernel is not early, so all that XLA computed is complete before any of them starts.
void launch_chain(const Chain& chain, cudaStream_t stream);

}  // namespace jmo
