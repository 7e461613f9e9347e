// Runs a chain on a GPU.
#pragma once

#include <cuda_runtime.h>

#include "handlers/chain.h"

namespace jmo {

// The first kernel does not start early, so all that XLA computed before the chain is complete when any of its kernels
// starts.
void launch_chain(const Chain& chain, cudaStream_t stream);

}  // namespace jmo
