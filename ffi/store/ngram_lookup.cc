#include "store/ngram_lookup.h"

namespace jmo {

NgramLookup::NgramLookup(NgramTable given, Backend& backend)
    : table(std::move(given)),
      rows_bytes_(kExactTokens * table.width() * sizeof(float)),
      bytes_(round_up(sizeof(NgramMailbox) + kExactTokens * table.order() * sizeof(int32_t) + rows_bytes_, 4096)),
      pages_(map_pages(bytes_)),
      pin_(backend.is_gpu() ? backend.pin(pages_.get(), bytes_) : nullptr) {}

// Pairs with the fence in `fetch_rows` of cuda/ngrams.cu.
bool NgramLookup::is_asked() const { return atomic::load(mailbox().request) != atomic::load(mailbox().reply); }

void NgramLookup::run() noexcept {
  NgramMailbox& own = mailbox();
  const uint64_t request = atomic::load(own.request);
  try {
    table.look_up(own.ids(), own.count, own.dtype, own.rows(table.order()));
  } catch (const std::exception&) {
    memset(own.rows(table.order()), 0xff, rows_bytes_);
  }
  atomic::store(own.reply, request);
}

}  // namespace jmo
