// Dense matrices in tiles: their product with a few tokens, and their rows as floats.
#include <utility>

#include "cuda/tiled_linear.cuh"

namespace jmo {
namespace {

constexpr int kRowsThatFillAnH100 = 8192, kBlocksThatFillAnH100 = 400;  // the rows with one tile to a warp

// As an LM head is. Its blocks take many waves, so they should not each repeat the work on x.
bool is_tall(const Bands& matrix) { return matrix.rows() > 65536; }
constexpr int kTallDepth = 8;

// Whether the kernel for one token can compute the norm that makes x itself; see multiply_one.
bool can_make_x(const Linear& linear, const Division& division) {
  const bool in_order = linear.run_shift == Linear{}.run_shift;
  return linear.tokens == 1 && in_order && division.warps >= division.cells && !is_tall(linear.matrix);
}

constexpr int kRunsPerBlock = kCellColumns / kRunColumns;

// Decodes rows of a packed matrix, as for an embedding. A thread takes 16 columns of one row. Neighbouring threads take
// neighbouring rows, since those lie together in a tile.
__global__ void take_rows(const __grid_constant__ TakeRows take) {
  const int index = blockIdx.x * kTileRows + threadIdx.x % kTileRows;
  const int column = (blockIdx.y * kRunsPerBlock + threadIdx.x / kTileRows) * kRunColumns;
  if (index < take.count && column < take.matrix.columns()) take.take_run(index, column);
}

}  // namespace

bool can_share_kernel(const Linear& first, const Linear& second) {
  const auto is_simple = [](const Linear& own) {
    return own.tokens == 1 && own.matrix.band[0].format.tiled && !own.bias && own.run_shift == Linear{}.run_shift;
  };
  return is_simple(first) && is_simple(second) && first.int8_activations == second.int8_activations &&
         first.matrix.count + second.matrix.count <= kMostBands;
}

void launch_tiled_linear(Linear linear, const LowRank& adapter, AddNorm norm, Queue queue, const Linear* beside,
                         int groups) {
  Bands& matrix = linear.matrix;
  const bool is_larger = !beside || beside->matrix.rows() < matrix.rows();
  const std::span<const char> weights = (is_larger ? matrix : beside->matrix).bytes();
  const DeviceProfile& profile = device_profile();
  BandGrid grid{.early_blocks = profile.scaled(kBlocksThatFillAnH100)};
  if (linear.tokens == 1) grid.adapter = adapter, grid.first_block[0] = adapter.down_blocks();
  for (int b = 0; b < matrix.count; ++b) grid.y[b] = linear.y + matrix.top[b];
  for (int b = 0; beside && b < beside->matrix.count; ++b) {
    grid.y[matrix.count] = beside->y + beside->matrix.top[b];
    matrix.add(beside->matrix.band[b]);
  }
  CellSizes cells, of_floats;
  for (int b = 0; b < matrix.count; ++b) {
    const Format format = matrix.band[b].format;
    cells.include(format);
    if (!linear.int8_activations || !is_integer(format.code)) of_floats.include(format);
  }
  cells.scales = of_floats.scales;  // Products in int8 read a cell's scales where they lie.
  const int depth = matrix.rows() > profile.scaled(kRowsThatFillAnH100) ? 2 : 1;
  const auto divide = matrix.rows() <= profile.multiprocessors * kTileRows ? Division::alone : Division::of;
  Division& division = grid.division = divide(matrix.columns(), linear.tokens, 1, depth, cells);
  if (groups == 1 && is_tall(matrix)) division = division.deepened(kTallDepth, linear.tokens, cells);
  // A block's stacks share x, so they must be in one group.
  while (groups > 1 && matrix.rows() / groups % (division.stacks * division.depth() * kTileRows)) --division.stacks;
  while (division.tokens << grid.pass_shift < linear.tokens) ++grid.pass_shift;
  for (int b = 0, rows = division.stacks * division.depth() * kTileRows; b < matrix.count; ++b) {
    grid.first_block[b + 1] = grid.first_block[b] + (matrix.band[b].rows + rows - 1) / rows;
  }
  grid.groups = groups, grid.group_blocks = grid.first_block[matrix.count] / groups;
  const dim3 blocks(grid.first_block[matrix.count] << grid.pass_shift);
  if (!norm.is_pre_norm() || !can_make_x(linear, division)) queue = launch_first(std::exchange(norm, {}), queue);
  Launch launch{blocks, division.threads(), queue, size_t(division.shared_bytes)};
  if (!grid.pass_shift) launch.weights = weights;
  if (linear.tokens == 1) return (norm.rows ? launch_for_one<true> : launch_for_one<false>)(launch, linear, grid, norm);
  launch_for_several(launch, linear, grid);
  if (adapter.rank) launch_low_rank(linear, adapter, queue.overlapping());
}

void launch_take_rows(const TakeRows& take, Queue queue) {
  const dim3 blocks((take.count + kTileRows - 1) / kTileRows,
                    (take.matrix.columns() + kCellColumns - 1) / kCellColumns);
  Launch{blocks, kTileRows * kRunsPerBlock, queue.stream}(take_rows, take);
}

}  // namespace jmo
