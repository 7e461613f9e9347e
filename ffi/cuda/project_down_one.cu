// Down, for one token.
#include "cuda/expert_projections.cuh"

template void jmo::launch_projection<true, jmo::Meeting::kOneToken>(const Batch&, const Division&, dim3, Queue);
