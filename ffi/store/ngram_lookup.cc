#include "store/ngram_lookup.h"

#include <bit>
#include <map>
#include <shared_mutex>

namespace jmo {
namespace {

struct Request {
  uint32_t id;
  uint16_t count, dtype;
};

// An answer holds the lock while it runs, so its lookup cannot go away meanwhile.
struct Living {
  std::shared_mutex mutex;
  std::map<uint32_t, const NgramLookup*> by_id;
  uint32_t last_id = 0;
};

Living& living() {
  static auto* const all = new Living;  // The driver's thread may outlive static objects.
  return *all;
}

}  // namespace

NgramLookup::NgramLookup(NgramTable given, Backend& backend)
    : table(std::move(given)),
      rows_offset_(round_up(kExactTokens * table.order() * sizeof(int32_t), 128)),
      bytes_(round_up(rows_offset_ + kExactTokens * table.width() * sizeof(float), 4096)),
      pages_(map_pages(bytes_)),
      pin_(backend.is_gpu() ? backend.pin(pages_.get(), bytes_) : nullptr) {
  const std::unique_lock lock(living().mutex);
  living().by_id[id_ = ++living().last_id] = this;
}

NgramLookup::~NgramLookup() {
  const std::unique_lock lock(living().mutex);
  living().by_id.erase(id_);
}

void* NgramLookup::request(int count, DType dtype) const {
  if (count > kExactTokens) throw Error("a step looks up at most ", kExactTokens, " n-grams, and not ", count);
  return std::bit_cast<void*>(Request{id_, uint16_t(count), uint16_t(dtype)});
}

void NgramLookup::answer(void* bits) noexcept {
  const auto request = std::bit_cast<Request>(bits);
  const std::shared_lock lock(living().mutex);
  const auto found = living().by_id.find(request.id);
  if (found == living().by_id.end()) return;
  const NgramLookup& own = *found->second;
  char* const rows = own.pages_.get() + own.rows_offset_;
  try {
    own.table.look_up(reinterpret_cast<const int32_t*>(own.pages_.get()), request.count, DType(request.dtype), rows);
  } catch (const std::exception&) {
    memset(rows, 0xff, own.bytes_ - own.rows_offset_);
  }
}

}  // namespace jmo
