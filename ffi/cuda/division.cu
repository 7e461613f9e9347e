// Chooses how a block of cuda/tile_product.cuh divides its warps and its shared memory.
#include <algorithm>
#include <bit>

#include "cuda/tile_product.cuh"

namespace jmo {

namespace {

constexpr int kNormBytes = 128;  // the static shared memory of block_sum, which a fused norm uses
constexpr int kMostBuffers = 2;

Division divide(int columns, int tokens, int together, int depth, int buffers, CellSizes sizes, int most_warps) {
  constexpr int kUsualWarps = 8;  // A block of short rows takes several stacks, to have so many.
  constexpr int kBlockBytes = kSharedBytesOfAnyCard - kNormBytes;
  const auto parts = [](int whole, int part) { return (whole + part - 1) / part; };
  Division d{.columns = columns, .depth_shift = std::countr_zero(unsigned(depth)), .buffers = buffers};
  d.cells = parts(columns, sizes.fewest_columns);
  d.numbers_bytes = sizes.scales, d.stored_bytes = sizes.stored, d.warp_bytes = sizes.scales + buffers * sizes.stored;
  d.together = together, d.codebook_bytes = sizes.codebook;
  const int bytes_left = kBlockBytes - together * d.codebook_bytes;
  const int stack_bytes = depth * d.cells * kLineBytes, most_stacks = std::max(together, kUsualWarps / d.cells);
  const int room = (bytes_left - std::min(tokens, kHeldTokens) * most_stacks * stack_bytes) / d.warp_bytes;
  const int most = std::clamp(room, together, most_warps) / together;
  d.warps = parts(d.cells, parts(d.cells, most));
  d.stacks = together * std::max(1, std::min(most, kUsualWarps / together) / d.warps);
  d.products_offset = d.stacks * d.warps * d.warp_bytes;
  const int fitting = (bytes_left - d.products_offset) / (d.stacks * stack_bytes);
  d.tokens = std::min<int>(tokens, std::bit_floor(unsigned(std::clamp(fitting, 1, kPassTokens))));
  d.codebooks_offset = d.products_offset + d.tokens * d.stacks * stack_bytes;
  d.shared_bytes = d.codebooks_offset + together * d.codebook_bytes;
  return d;
}

}  // namespace

Division Division::alone(int columns, int tokens, int together, int depth, CellSizes sizes) {
  return divide(columns, tokens, together, depth, std::min(depth, kMostBuffers), sizes, kProductWarps);
}

// A block computes only once its weights have arrived, so a multiprocessor should hold a second block that loads
// meanwhile. If two do not fit in shared memory, this tries one buffer to a warp, and then fewer warps. It never takes
// fewer tokens in a pass, since each further pass reads the weights again.
Division Division::of(int columns, int tokens, int together, int depth, CellSizes sizes) {
  constexpr int kFewestWarps = 4;
  const int half = device_profile().shared_bytes_of_half() - kNormBytes;
  const Division whole = alone(columns, tokens, together, depth, sizes);
  if (whole.shared_bytes <= half) return whole;
  for (int warps = kProductWarps; warps >= kFewestWarps; --warps) {
    const Division smaller = divide(columns, tokens, together, depth > kMostBuffers ? depth : 1, 1, sizes, warps);
    if (smaller.shared_bytes <= half && smaller.tokens >= whole.tokens) return smaller;
  }
  return whole;
}

// Each wave of blocks quantizes x again, and waits for its first weights with nothing to compute.
Division Division::deepened(int depth, int all_tokens, CellSizes sizes) const {
  constexpr int kWarpsToDeepen = 8;  // Shorter rows are slower in deeper stacks.
  if (warps < kWarpsToDeepen || all_tokens == 1 || all_tokens > kHeldTokens) return *this;
  const Division deeper = of(columns, all_tokens, together, depth, sizes);
  const bool fits_twice = deeper.shared_bytes <= device_profile().shared_bytes_of_half();
  return fits_twice && deeper.warps >= warps && deeper.tokens >= tokens ? deeper : *this;
}

}  // namespace jmo
