// A dense layer on the CPU workers. XLA's own widens all of a 16-bit matrix before it multiplies.
#pragma once

#include "core/linear.h"
#include "cpu/workers.h"

namespace jmo {

void run_linear_on_cpu(const Linear& linear, Workers& workers);

}  // namespace jmo
