// Divides a decode call on experts in tiles among the blocks of its two kernels.
#include "cuda/tiled_experts.cuh"

namespace jmo {

void launch_tiled_experts(const Batch& batch, int tasks, int tokens, Queue queue) {
  constexpr int kDepth = 2;
  // In a decode batch few tokens meet one expert, and room for more would leave less for other blocks.
  const int at_once = std::min(tokens, tokens <= kExactTokens ? kPassTokens / 2 : kPassTokens);
  for (const Part part : {kGate, kDown}) {
    const int width = batch.shape.padded_width(), hidden = batch.shape.padded_hidden();
    const int together = part == kDown ? 1 : 2;
    const int tiles = together * (part == kDown ? hidden : batch.shape.side_rows(width)) / kTileRows;
    const Division division = Division::of(part == kDown ? width : hidden, at_once, together, kDepth, batch.cells);
    const int block_tiles = division.stacks * division.depth();
    const dim3 blocks((tiles + block_tiles - 1) / block_tiles, tasks);
    const auto for_one = part == kDown ? launch_projection<true, true> : launch_projection<false, true>;
    const auto for_several = part == kDown ? launch_projection<true, false> : launch_projection<false, false>;
    (tokens == 1 ? for_one : for_several)(batch, division, blocks, queue);
    queue = queue.overlapping();
  }
}

}  // namespace jmo
