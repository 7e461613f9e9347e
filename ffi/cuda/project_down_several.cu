// Down, for several tokens.
#include "cuda/expert_projections.cuh"

template void jmo::launch_projection<true, false>(const Batch&, const Division&, dim3, Queue);
