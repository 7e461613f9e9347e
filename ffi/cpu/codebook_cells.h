// Decodes the cells of formats/codebooks.h, over a Lanes type L that has:
//  - Entries<layout, lookup>{cell}, whose read(first row, line, to) gives each row's entries for a line's four indices;
//  - look_up_nibbles(table, bytes), which goes by the low nibbles of bytes that are under 128;
//  - negate_where(bytes, signs, bit), which negates the bytes whose sign has that bit.
#pragma once

#include "cpu/cells.h"

namespace jmo {

template <class L, Code kCode, Lookup kLookup>
class CodebookDecoder {
 public:
  JMO_SHARED explicit CodebookDecoder(const char* cell) : cell_(cell), entries_{cell} {}

  // Calls `use(quad, values)` for the eight quads of a block, in order, and for the slice that starts at `row`.
  template <class Use>
  JMO_SHARED void decode(size_t row, size_t block, Use use) const {
    constexpr int kIndices = kBlockColumns / Layout::kColumns;
    const Uints flips = Layout::template flips<Uints>(cell_ + 4 * row, block);
    Uints entries[4];
#pragma GCC unroll 8
    for (int i = 0; i < kIndices; ++i) {
      if (i % 4 == 0) entries_.read(row, block * (kIndices / 4) + i / 4, entries);
      const Uints entry = entries[i % 4];
      if constexpr (Layout::kColumns == 4) {
        use(i, Words(L::negate_where(entry, flips, Layout::sign_bit(i)) + uint8_t(Layout::kZeros)));
      } else {
        static constexpr Table kTable = traits_of(kCode).table;
        const Uints places = Layout::flipped_levels(entry, flips, i);
        use(2 * i, L::look_up_nibbles(kTable, Words(places)));
        use(2 * i + 1, L::look_up_nibbles(kTable, Words(places >> 4)));
      }
    }
  }

 private:
  using Layout = CodebookCell<kCode>;
  using Uints = typename L::Uints;
  using Words = typename L::Words;

  const char* const cell_;
  const typename L::template Entries<Layout, kLookup> entries_;
};

// A cell's values as codes of whole bytes, so that the lookups are made once however many tokens meet it.
struct alignas(64) Unfolded {
  char codes[kCellColumns * kTileRows];

  template <class L, Lookup kLookup>
  JMO_SHARED void fill(const Cell& cell) {
    with_code<kCodebookCodes>(cell.format.code, [&](auto code) { fill<L, code(), kLookup>(cell.start); });
  }

 private:
  template <class L, Code kCode, Lookup kLookup>
  __attribute__((noinline)) void fill(const char* __restrict start) {
    const CodebookDecoder<L, kCode, kLookup> decoder(start);
#pragma GCC unroll 1
    for (size_t i = 0; i < L::kSlices * kCellColumns / kBlockColumns; ++i) {
      const size_t block = i / L::kSlices, row = i % L::kSlices * L::kWidth;
      decoder.decode(row, block, [&](int quad, typename L::Words values) {
        memcpy(codes + (8 * block + quad) * kLineBytes + 4 * row, &values, sizeof values);
      });
    }
  }
};

}  // namespace jmo
