// How the kernels for dense matrices in tiles divide their rows, and their launchers. A kernel has code for every
// format and is slow to compile, so each has a file of its own.
#pragma once

#include "cuda/dense.h"
#include "cuda/tile_product.cuh"

namespace jmo {

// Maps blocks to rows. Each band of the matrix (see Bands) has blocks of its own. If the tokens take several passes,
// each pass has its own block. Those for the same rows are neighbours, so all but one find the weights in the L2 cache.
struct BandGrid {
  Division division;
  int pass_shift;
  int early_blocks;  // about as many as the GPU holds at once: those that start early, and pace their copies
  int first_block[kMostBands + 1];
  float* y[kMostBands];  // where each band's results start
  LowRank adapter;       // with one token; its blocks come before the first band's
  // The rows of x that each token has, and the blocks that read each. See launch_grouped_linear.
  int groups, group_blocks;

  __device__ __forceinline__ int first_column(int block) const {
    return groups > 1 ? block / group_blocks * division.columns : 0;
  }
};

// A warp's stack in one of the bands.
struct BandStack : Stack {
  int top, rows;  // its first row among all, and how many its band has from there on
  float* y;       // that row's result for the first token
};

__device__ __forceinline__ BandStack stack_of(const Linear& linear, const BandGrid& grid, int block) {
  const Division& division = grid.division;
  int band = 0;
  while (block >= grid.first_block[band + 1]) ++band;
  const Matrix& matrix = linear.matrix.band[band];
  const int tile = ((block - grid.first_block[band]) * division.stacks + threadIdx.z) << division.depth_shift;
  const int rows = matrix.rows - tile * kTileRows, tiles = min(division.depth(), (rows + kTileRows - 1) / kTileRows);
  return {{division, matrix.format, linear.int8_activations, matrix.start, division.columns, tile, tiles},
          linear.matrix.top[band] + tile * kTileRows,
          rows,
          grid.y[band] + tile * kTileRows};
}

void launch_for_several(const Launch& launch, const Linear& linear, const BandGrid& grid);
template <bool kMakesX>
void launch_for_one(const Launch& launch, const Linear& linear, const BandGrid& grid, const AddNorm& norm);

}  // namespace jmo
