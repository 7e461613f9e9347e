// Gate and up, for a few tokens in turn.
#include "cuda/expert_projections.cuh"

template void jmo::launch_projection<false, jmo::Meeting::kInTurn>(const Batch&, const Division&, dim3, Queue);
