// The XLA custom calls, by name.
#pragma once

#include <map>
#include <string>

namespace jmo {

using Handlers = std::map<std::string, void*>;

Handlers cpu_handlers();
// Empty in a build without CUDA.
Handlers cuda_handlers();
// Those of them that are no layer call.
Handlers cuda_dense_handlers();

}  // namespace jmo
