// Down, for a few tokens in turn.
#include "cuda/expert_projections.cuh"

template void jmo::launch_projection<true, jmo::Meeting::kInTurn>(const Batch&, const Division&, dim3, Queue);
