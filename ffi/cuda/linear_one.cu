// The product with one token whose x is given.
#include "cuda/linear_one.cuh"

template void jmo::launch_for_one<false>(const Launch&, const Linear&, const BandGrid&, const AddNorm&);
