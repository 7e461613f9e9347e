// A table of hashed n-gram embeddings, whose rows stay in their files. See checkpoint/ngram_table.py.
#pragma once

#include <vector>

#include "formats/packing.h"

namespace jmo {

struct NgramTable {
  std::vector<int64_t> multipliers;     // one for each token of the longest n-gram
  std::vector<int64_t> sizes, offsets;  // of each head's rows. Each length from 2 on has as many heads.
  // One below the other, with whole rows. They are floats, or bytes: GGUF's `blocks`, or otherwise e4m3.
  std::vector<Tensor> parts;
  std::optional<Packing> blocks;
  int columns;
  float scale;

  int order() const { return multipliers.size(); }
  int width() const { return sizes.size() * columns; }

  // From ids [count, order()], the latest first, to [count, width()].
  void look_up(const int32_t* ngrams, int count, DType dtype, void* to) const;
};

}  // namespace jmo
