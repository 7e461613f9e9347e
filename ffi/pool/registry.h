// Finds pools by the id that compiled programs carry. Ids are never reused, so a stale program finds nothing.
#pragma once

#include <cstdint>
#include <memory>

#include "pool/pool.h"

namespace jmo {

int64_t register_pool(std::shared_ptr<Pool> pool);
bool is_open(int64_t id);
// Throws if the pool is closed. The pool is not freed while the result lives.
std::shared_ptr<Pool> find_pool(int64_t id);
// A program that carries an id cannot be found in the compilation cache by the next pool. So a program may instead
// take a handle: a buffer on the device, whose address stands for the pool and its runtime until the pool is closed.
void register_handle(const void* handle, int64_t id);
// Zero, which no pool has, if the handle is not known.
int64_t id_of_handle(const void* handle);
// On a mesh, one program serves every device. It carries a negative id, of a group with a pool for each device.
void register_member(int64_t group, int device_ordinal, int64_t id);
// An id that is not a group's is returned as it is. Zero if the group has no open pool on that device.
int64_t id_on_device(int64_t id, int device_ordinal);
// Returns false if something may still be using the pool's memory, which is then never freed.
bool close_pool(int64_t id);

}  // namespace jmo
