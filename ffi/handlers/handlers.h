// The XLA custom calls, by name.
#pragma once

#include <map>
#include <string>

namespace jmo {

using Handlers = std::map<std::string, void*>;

Handlers cpu_handlers();
// Empty in a build without CUDA.
Handlers cuda_handlers();

}  // namespace jmo
