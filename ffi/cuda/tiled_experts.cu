// Divides a decode call on experts in tiles among the blocks of its two kernels.
#include "cuda/tiled_experts.cuh"

namespace jmo {
namespace {

template <bool kIsDown>
auto launcher(int tokens) {
  return tokens == 1              ? launch_projection<kIsDown, Meeting::kOneToken>
         : tokens <= kExactTokens ? launch_projection<kIsDown, Meeting::kInTurn>
                                  : launch_projection<kIsDown, Meeting::kAtOnce>;
}

}  // namespace

void launch_tiled_experts(const Batch& batch, int tasks, int tokens, Queue queue) {
  constexpr int kDepth = 2;
  const int at_once = tokens <= kExactTokens ? 1 : kPassTokens;
  for (const Part part : {kGate, kDown}) {
    const int width = batch.shape.padded_width(), hidden = batch.shape.padded_hidden();
    const int together = part == kDown ? 1 : 2;
    const int tiles = together * (part == kDown ? hidden : batch.shape.side_rows(width)) / kTileRows;
    const Division division = Division::of(part == kDown ? width : hidden, at_once, together, kDepth, batch.cells);
    const int block_tiles = division.stacks * division.depth();
    const dim3 blocks((tiles + block_tiles - 1) / block_tiles, tasks);
    (part == kDown ? launcher<true>(tokens) : launcher<false>(tokens))(batch, division, blocks, queue);
    queue = queue.overlapping();
  }
}

}  // namespace jmo
