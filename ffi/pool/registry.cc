#include "pool/registry.h"

#include <unordered_map>

namespace jmo {
namespace {

struct Registry {
  std::mutex mutex;
  int64_t last_id = 0;
  std::unordered_map<int64_t, std::shared_ptr<Pool>> open;
  std::unordered_map<const void*, int64_t> handles;
  std::map<std::pair<int64_t, int>, int64_t> members;
  std::vector<std::shared_ptr<Pool>> abandoned;
};

// Never destroyed: at exit, and in a forked child, joining the pools' threads could hang.
Registry& registry() {
  static auto* instance = new Registry;
  return *instance;
}

}  // namespace

int64_t register_pool(std::shared_ptr<Pool> pool) {
  std::lock_guard lock(registry().mutex);
  registry().open[++registry().last_id] = std::move(pool);
  return registry().last_id;
}

bool is_open(int64_t id) {
  std::lock_guard lock(registry().mutex);
  return registry().open.contains(id);
}

std::shared_ptr<Pool> find_pool(int64_t id) {
  std::lock_guard lock(registry().mutex);
  const auto found = registry().open.find(id);
  if (found == registry().open.end()) throw Error("the expert pool is closed; build a new one and compile again");
  return found->second;
}

void register_handle(const void* handle, int64_t id) {
  std::lock_guard lock(registry().mutex);
  registry().handles[handle] = id;
}

int64_t id_of_handle(const void* handle) {
  std::lock_guard lock(registry().mutex);
  const auto found = registry().handles.find(handle);
  return found == registry().handles.end() ? 0 : found->second;
}

void register_member(int64_t group, int device_ordinal, int64_t id) {
  std::lock_guard lock(registry().mutex);
  registry().members[{group, device_ordinal}] = id;
}

int64_t id_on_device(int64_t id, int device_ordinal) {
  if (id >= 0) return id;
  std::lock_guard lock(registry().mutex);
  const auto found = registry().members.find({id, device_ordinal});
  return found == registry().members.end() ? 0 : found->second;
}

bool close_pool(int64_t id) {
  std::unique_lock lock(registry().mutex);
  auto node = registry().open.extract(id);
  const auto names_it = [&](const auto& entry) { return entry.second == id; };
  std::erase_if(registry().handles, names_it);
  std::erase_if(registry().members, names_it);
  lock.unlock();
  if (!node) return true;
  const std::shared_ptr<Pool>& pool = node.mapped();
  // Nobody new can find the pool, so once the count is down to ours every handler has returned.
  const bool alone = poll_until(pool->timeout(), [&] { return pool.use_count() == 1; });
  if (pool->close() && alone) return true;
  lock.lock();
  registry().abandoned.push_back(pool);
  return false;
}

}  // namespace jmo
