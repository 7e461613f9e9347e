// Finds pools by the id that compiled programs carry. Ids are never reused, so a stale program finds nothing.
#pragma once

#include <cstdint>
#include <memory>

#include "core/pool.h"

namespace jmo {

int64_t register_pool(std::shared_ptr<Pool> pool);
bool is_open(int64_t id);
// Throws if the pool is closed. The pool is not freed while the result lives.
std::shared_ptr<Pool> find_pool(int64_t id);
// Returns false if something may still be using the pool's memory, which is then never freed.
bool close_pool(int64_t id);

}  // namespace jmo
