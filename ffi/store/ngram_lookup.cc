#include "store/ngram_lookup.h"

namespace jmo {

NgramLookup::NgramLookup(NgramTable given, Backend& backend)
    : table(std::move(given)),
      bytes_(round_up(sizeof(NgramMailbox) + kExactTokens * (table.order() + table.width()) * sizeof(float), 4096)),
      pages_(map_pages(bytes_)),
      pin_(backend.is_gpu() ? backend.pin(pages_.get(), bytes_) : nullptr) {}

// Pairs with the fence in `fetch_rows` of cuda/ngrams.cu.
bool NgramLookup::is_asked() const { return atomic::load(mailbox().request) != atomic::load(mailbox().reply); }

void NgramLookup::run() {
  table.look_up(mailbox().ids(), mailbox().count, mailbox().dtype, mailbox().rows(table.order()));
}

void NgramLookup::reply(bool failed) {
  mailbox().failed = failed;
  atomic::store(mailbox().reply, atomic::load(mailbox().request));
}

}  // namespace jmo
