// Chooses how a block of cuda/tile_product.cuh divides its warps and its shared memory.
#include <algorithm>
#include <bit>

#include "cuda/tile_product.cuh"

namespace jmo {

Division Division::of(int columns, int tokens, int together, int depth, CellSizes sizes) {
  constexpr int kUsualWarps = 8;  // A block of short rows takes several stacks, to have so many.
  constexpr int kBlockBytes = kSharedBytesOfAnyCard - 128;  // A norm needs the rest.
  const auto parts = [](int whole, int part) { return (whole + part - 1) / part; };
  Division d{.columns = columns, .depth_shift = std::countr_zero(unsigned(depth))};
  d.cells = parts(columns, sizes.fewest_columns);
  d.numbers_bytes = sizes.scales, d.stored_bytes = sizes.stored, d.warp_bytes = sizes.scales + depth * sizes.stored;
  d.codebooks = together, d.codebook_bytes = tokens == 1 ? sizes.codebook : 0;
  const int x_bytes = tokens == 1 ? together * d.codebook_bytes : parts(columns, kCellColumns) * sizeof(QuantizedCell);
  const int stack_bytes = depth * d.cells * kLineBytes, most_stacks = std::max(together, kUsualWarps / d.cells);
  const int room = (kBlockBytes - x_bytes - (tokens == 1 ? most_stacks : 4) * stack_bytes) / d.warp_bytes;
  const int most = std::clamp(room, together, kProductWarps) / together;
  d.warps = parts(d.cells, parts(d.cells, most));
  d.stacks = together * std::max(1, std::min(most, kUsualWarps / together) / d.warps);
  d.products_offset = d.stacks * d.warps * d.warp_bytes;
  const int fitting = (kBlockBytes - d.products_offset) / (x_bytes + d.stacks * stack_bytes);
  d.tokens = std::min<int>(tokens, std::bit_floor(unsigned(std::clamp(fitting, 1, kPassTokens))));
  d.x_offset = d.products_offset + d.tokens * d.stacks * stack_bytes;
  d.shared_bytes = d.x_offset + d.tokens * x_bytes;
  return d;
}

}  // namespace jmo
