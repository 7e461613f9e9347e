// Divides a decode call on experts in tiles among the blocks of its two kernels.
#include "cuda/tiled_experts.cuh"

namespace jmo {
namespace {

int blocks_for(int tiles, const Division& division) { return (tiles - 1) / (division.stacks * division.depth()) + 1; }

// For tasks of `tiles` each.
Division divide(int columns, int tokens, int together, CellSizes cells, int tasks, int tiles) {
  constexpr int kDepth = 2, kDeeper = 4;
  const Division usual = Division::of(columns, tokens, together, kDepth, cells);
  const bool is_one_wave = tasks * blocks_for(tiles, usual) <= 2 * device_profile().multiprocessors;
  return is_one_wave ? usual : usual.deepened(kDeeper, tokens, cells);
}

}  // namespace

void launch_tiled_experts(const Batch& batch, int tasks, int tokens, Queue queue) {
  // In a decode batch few tokens meet one expert, and room for more would leave less for other blocks.
  const int at_once = std::min(tokens, tokens <= kExactTokens ? kHeldTokens : kPassTokens);
  for (const Part part : {kGate, kDown}) {
    const int width = batch.shape.padded_width(), hidden = batch.shape.padded_hidden();
    const int together = part == kDown ? 1 : 2;
    const int tiles = together * (part == kDown ? hidden : batch.shape.side_rows(width)) / kTileRows;
    const Division division = divide(part == kDown ? width : hidden, at_once, together, batch.cells, tasks, tiles);
    const auto for_one = part == kDown ? launch_projection<true, true> : launch_projection<false, true>;
    const auto for_several = part == kDown ? launch_projection<true, false> : launch_projection<false, false>;
    (tokens == 1 ? for_one : for_several)(batch, division, dim3(blocks_for(tiles, division), tasks), queue);
    queue = queue.overlapping();
  }
}

}  // namespace jmo
