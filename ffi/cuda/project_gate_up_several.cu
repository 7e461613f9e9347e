// Gate and up, for several tokens.
#include "cuda/expert_projections.cuh"

template void jmo::launch_projection<false, false>(const Batch&, const Division&, dim3, Queue);
