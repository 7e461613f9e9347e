// Down, for one token.
#include "cuda/expert_projections.cuh"

template void jmo::launch_projection<true, true>(const Batch&, const Division&, dim3, Queue);
