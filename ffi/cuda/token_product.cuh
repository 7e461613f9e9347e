// A stack's product with one token, which gives the bits of tile_product.cuh in less time.
//
// A decode step of one sequence is a series of these products, each waiting for the last, so their latency is what
// counts. A warp therefore dispatches on its format and loads its weights before x is ready, and then keeps its columns
// of x in registers.
#pragma once

#include "cuda/tile_product.cuh"

namespace jmo {

// A warp's 256 values of x, as multiply_floats reads them.
struct HeldToken {
  static constexpr int count = 1;
  float value[8];  // see read_quads

  __device__ __forceinline__ static int place(int column) { return column; }
  __device__ __forceinline__ static void prefetch(int, int, int) {}
  __device__ __forceinline__ void read(int, int at, float (&to)[8]) const {
    const int holder = unsigned(at) % kCellColumns / kBlockColumns * 4 + quarter();
#pragma unroll
    for (int i = 0; i < 8; ++i) to[i] = __shfl_sync(~0u, value[i], holder);
  }
};

// A cell's product with one token in int8. Each block of x is a column of mma's second operand, so the threads of
// quarter q get the integer sums of chunk q. Returns the product of the thread's two rows.
template <Code kCode, int kStep>
__device__ __forceinline__ float2 multiply_integers(const WarpCell& cell, const QuantizedColumns& x) {
  constexpr int kHalves = kBlockColumns / kStep, kSteps = 2 * kHalves, kChunks = kCellColumns / kChunkColumns;
  BiasedSums dots[kSteps];
#pragma unroll
  for (int chunk = 0; chunk < kChunks; ++chunk) {
    const uint2 codes = row_pair() / 2 == chunk ? x.codes : uint2{};
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const auto quads = [&](int half) { return cell.values<kCode>(chunk, step / kHalves * 8 | half * 4 | quarter()); };
      if constexpr (kHalves == 1) {
        mma_bytes(dots[step].bits, quads(0), quads(1), codes.x, codes.y);
      } else {
        mma_bytes(dots[step].bits, quads(step % 2), step % 2 ? codes.y : codes.x);
      }
    }
  }

  struct Step {
    Several<float, 2> dot, scale, minimum;
    float x_scale, x_sum;
  } steps[kSteps] = {};
#pragma unroll
  for (int step = 0; step < kSteps; ++step) {
    Step& own = steps[step];
    const int block = step / kHalves, group = (quarter() * kChunkColumns + step * kStep) >> cell.format.group_shift;
    const float whole = x.sums.value(block), first_half = x.sums.value(2 + block);
    own.x_sum = kHalves == 1 ? whole : step % 2 ? whole - first_half : first_half;
    own.x_scale = __shfl_sync(~0u, x.scale, 4 * (2 * quarter() + block));
    const float bias = fmaf(cell.format.zero, own.x_sum, BiasedSums::kBias);
    own.dot = {dots[step].value(block, bias), dots[step].value(2 + block, bias)};
    cell.read_scales<2>(group, group + 1, 1, 2 * row_pair(), own.scale.at, own.minimum.at);
  }

  // The float sums must take the chunks in order, so they pass from one quarter to the next. Chunks past a short cell's
  // end hold unrelated bytes, and are left out.
  const auto fma = [](float a, float b, float c) { return fmaf(a, b, c); };
  float product[2] = {};
#pragma unroll
  for (int i = 0; i < 2 * kChunks; ++i) {
    const int chunk = i / 2, row = i % 2;
    float sum = product[row];
#pragma unroll
    for (const Step& s : steps) {
      sum = cell.format.has_minimums()
                ? add_step<true>(sum, s.dot.at[row], s.scale.at[row], s.minimum.at[row], s.x_scale, s.x_sum, fma)
                : add_step<false>(sum, s.dot.at[row], s.scale.at[row], 0.f, s.x_scale, s.x_sum, fma);
    }
    sum = __shfl_sync(~0u, sum, chunk, 4);
    if (chunk == 0 || chunk * kChunkColumns < cell.columns) product[row] = sum;
  }
  return {product[0], product[1]};
}

template <class Known>
__device__ __forceinline__ void multiply_cells(const Stack& stack, Known known, int number, const HeldToken& x) {
  const auto each_tile = [&](auto multiply) __attribute__((always_inline)) {
    await_copies_of_warp();
#pragma unroll 1
    for (int t = 0; t < stack.tiles; ++t) {
      float* const products = stack.division.products(threadIdx.z, t) + number * kTileRows;
      multiply(stack.cell(known, number, t), Products{reinterpret_cast<float2*>(products), 0});
      __syncwarp();
    }
  };
  if constexpr (Known::kInt8) {
    const QuantizedColumns quantized(x.value);
    known.with_constants([&](auto code, auto step) __attribute__((always_inline)) {
      each_tile([&](const WarpCell& cell, Products products) __attribute__((always_inline)) {
        const float2 product = multiply_integers<decltype(code)::value, decltype(step)::value>(cell, quantized);
        if (quarter() == 0) products.write(0, product);
      });
    });
  } else {
    each_tile([&](const WarpCell& cell, Products products) __attribute__((always_inline)) {
      known.with_constants([&](auto code) __attribute__((always_inline)) {
        multiply_floats<decltype(code)::value>(cell, number << cell_shift(cell.format.code), x, 0, products);
      });
    });
  }
}

// See Stack::each_cell. `read(span, value)` gives the 256 columns of x from span * 256.
template <class Read>
__device__ __forceinline__ void multiply_token(const Stack& stack, bool paced, Read read) {
  const auto hold = [&](int column) __attribute__((always_inline)) {
    HeldToken x;
    read(column / kCellColumns, x.value);
    return x;
  };
  stack.each_cell(paced, hold, [&](auto known, int number, const HeldToken& x) __attribute__((always_inline)) {
    multiply_cells(stack, known, number, x);
  });
}

}  // namespace jmo
