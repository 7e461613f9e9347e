// The product with one token, which also computes the norm that makes x.
#include "cuda/linear_one.cuh"

template void jmo::launch_for_one<true>(const Launch&, const Linear&, const BandGrid&, const AddNorm&);
