// One warp's product of 32 rows by 64 columns of weights and many tokens in int8, in the order of summation of
// formats/tiles.h. Here a chunk is those 64 columns.
//
// Only the decoding depends on the format. It leaves signed bytes in registers, which are then multiplied by every
// token.
#pragma once

#include "cuda/cell_product.cuh"
#include "cuda/common_formats.cuh"

namespace jmo {

constexpr int kStripTiles = 2, kStripRows = kStripTiles * kTileRows;  // A strip is the rows of one warp.

// One token's 64 values for a chunk, as two blocks of int8 codes.
struct alignas(16) QuantizedChunk {
  uint2 codes[4][2];  // for each quarter and block, a quad of each half
  float scales[2];
  float offsets[2];  // what add_step multiplies a minimum by, in a step of the whole block

  // Quantizes the values of read_quads. The whole warp calls it, and each four threads write one block of a row if it
  // is `wanted`.
  __device__ __forceinline__ static void write(QuantizedChunk* row, int block, const float (&value)[8], bool wanted) {
    const QuantizedColumns own(value);
    int sum = __dp4a(int(own.codes.x), 0x01010101, __dp4a(int(own.codes.y), 0x01010101, 0));
    sum += __shfl_xor_sync(~0u, sum, 1);
    sum += __shfl_xor_sync(~0u, sum, 2);
    if (!wanted) return;
    QuantizedChunk& chunk = row[block / 2];
    chunk.codes[quarter()][block % 2] = own.codes;
    if (quarter() == 0) chunk.scales[block % 2] = own.scale, chunk.offsets[block % 2] = -(own.scale * float(sum));
  }
};

// Where a token's chunks of one cell start in shared memory. The gap after each pair keeps the scales that a warp reads
// together in different banks.
JMO_SHARED constexpr int staged_offset(int token) {
  return token * (kCellColumns / kChunkColumns) * int(sizeof(QuantizedChunk)) + token / 2 * 16;
}

// A thread's sums in a strip, as [group of kPassTokens tokens][tile]. Each float4 is in mma's layout: the thread's
// first row for its two tokens, and then its second row for them.
template <int kGroups>
using StripSums = float4[kGroups][kStripTiles];

// A strip's cells in shared memory, with their scales and minimums as floats.
struct StripCells {
  Format format;
  char* stored;
  int stored_bytes;  // of a tile
  float* numbers;    // [step][scales, and minimums if there are any][tile][kTileRows]
  const uint32_t* codebook;

  JMO_SHARED static int step_columns(Format format) { return format.group_shift == 4 ? 16 : kBlockColumns; }
  JMO_SHARED static constexpr int step_numbers(bool has_minimums) { return kStripRows << has_minimums; }

  // The whole warp calls it, once the cells have arrived.
  __device__ __forceinline__ void open(int columns) const {
    with_format(format, true, [&](auto known) __attribute__((always_inline)) {
      if constexpr (decltype(known)::kInt8) open(known.format(), unknown(columns));
    });
    __syncwarp();
  }

 private:
  // A thread takes half a tile's rows, in every eighth step.
  __device__ __forceinline__ void open(Format known, int columns) const {
    const unsigned own = unknown(lane()), tile = own / 2 % 2, row = own % 2 * 8;
    const Cell cell{known, columns, stored + tile * stored_bytes};
    __builtin_assume(columns > 0 && columns <= kCellColumns && columns % kChunkColumns == 0);
#pragma unroll 1
    for (int step = own / 4; step * step_columns(known) < columns; step += 8) {
      const int group = step * step_columns(known) >> known.group_shift;
      float* const scales = numbers + step * step_numbers(known.has_minimums()) + own % 4 * 8;
      cell.read_scales<8>(group, group + 1, 1, row, scales, scales + kStripRows);
    }
  }
};

// A chunk of a strip, decoded. The whole warp makes it and multiplies by it.
class StripChunk {
  static constexpr int kRuns = kChunkColumns / kRunColumns;

 public:
  __device__ __forceinline__ StripChunk(const StripCells& cells, int chunk) : cells_(cells), chunk_(chunk) {
    with_code<kIntegerCodes & kStoredCodes>(unknown(cells.format).code, [&](auto code) __attribute__((always_inline)) {
      __builtin_assume(cells.codebook != nullptr);
      const unsigned own = unknown(lane()) % 4;
#pragma unroll
      for (int tile = 0; tile < kStripTiles; ++tile) {
        const WarpCell cell{{{}, 0, cells.stored + unknown(tile * cells.stored_bytes)}, {}, {}, cells.codebook};
        decode<decltype(code)::value>(cell, own, weights_[tile]);
      }
    });
  }

  // `x` is the cell's tokens, laid out by staged_offset. The sums of those past `tokens` mean nothing.
  template <int kGroups>
  __device__ __forceinline__ void multiply(const char* x, int tokens, StripSums<kGroups>& products) const {
    const bool halves = StripCells::step_columns(cells_.format) == 16;
    if (!cells_.format.has_minimums()) {
      halves ? add_steps<16, false>(x, tokens, products) : add_steps<kBlockColumns, false>(x, tokens, products);
    } else {
      halves ? add_steps<16, true>(x, tokens, products) : add_steps<kBlockColumns, true>(x, tokens, products);
    }
  }

 private:
  // Subtracts Format::zero from four values at once. Each difference fits in a signed byte, so no byte carries into the
  // next.
  __device__ __forceinline__ uint32_t less_zero(uint32_t values) const {
    return (values + 0x01010101u * (128 - cells_.format.zero)) ^ 0x80808080u;
  }

  // As look_up, for a word's low nibbles and its high ones at once.
  template <Code kCode>
  __device__ __forceinline__ void look_up_both(uint32_t codes, uint32_t& low, uint32_t& high) const {
    constexpr uint64_t kFirst = traits_of(kCode).table.eight(0), kSecond = traits_of(kCode).table.eight(8);
    const uint32_t places = codes & 0x77777777u, halves = 0x32103210u | (codes >> 1 & 0x44444444u);
    const auto four = [&](int shift) {
      const auto from = [&](uint64_t eight) {
        return permute(less_zero(uint32_t(eight)), less_zero(eight >> 32), places >> shift);
      };
      return permute(from(kFirst), from(kSecond), halves >> shift);
    };
    low = permute(four(0), four(16), 0x6420), high = permute(four(0), four(16), 0x7531);
  }

  // `own` is the thread's quarter.
  template <Code kCode>
  __device__ __forceinline__ void decode(const WarpCell& cell, unsigned own, uint2 (&to)[kRuns]) const {
#pragma unroll
    for (int run = 0; run < (has_table(kCode) ? kRuns / 2 : kRuns); ++run) {
      const unsigned quad = 4 * run | own;
      if constexpr (has_table(kCode)) {
        const uint2 low = cell.values<Code::kUint4>(chunk_, quad), high = cell.values<Code::kUint4>(chunk_, quad | 8);
        look_up_both<kCode>(low.x | high.x << 4, to[run].x, to[run + 2].x);
        look_up_both<kCode>(low.y | high.y << 4, to[run].y, to[run + 2].y);
      } else if constexpr (traits_of(kCode).book.columns == 8) {
        // Two neighbours have the quads of one entry, so each looks up one of their two rows.
        const auto of_own_row = [&](unsigned wanted) {
          return codebook_quad<kCode>(cell.codebook, cell.start + 8 * row_pair() + own % 2 * 4, 2 * chunk_ + run / 2,
                                      wanted);
        };
        const uint32_t kept = less_zero(of_own_row(quad % 8));
        const uint32_t given = less_zero(__shfl_xor_sync(~0u, of_own_row(quad % 8 ^ 1), 1));
        to[run] = own % 2 ? uint2{given, kept} : uint2{kept, given};
      } else {
        const uint2 values = cell.values<kCode>(chunk_, quad);
        to[run] = {less_zero(values.x), less_zero(values.y)};
      }
    }
  }

  // An mma whose int32 sums are read as floats; see BiasedSums.
  template <class... Operands>
  __device__ __forceinline__ static float4 dots(Operands... operands) {
    constexpr float kBias = BiasedSums::kBias;
    const uint4 bits = mma_signed(operands..., to_bits(kBias));
    return {from_bits(bits.x) - kBias, from_bits(bits.y) - kBias, from_bits(bits.z) - kBias, from_bits(bits.w) - kBias};
  }

  template <int kStep, bool kHasMinimums, int kGroups>
  __device__ __forceinline__ void add_steps(const char* x, int tokens, StripSums<kGroups>& products) const {
    constexpr int kSteps = kChunkColumns / kStep, kAtOnce = 2;  // groups between branches
    float2 scales[kStripTiles][kSteps], minimums[kStripTiles][kSteps];
    constexpr int kStepNumbers = StripCells::step_numbers(kHasMinimums);
    const float* const numbers = cells_.numbers + chunk_ * kSteps * kStepNumbers + 2 * row_pair();
#pragma unroll
    for (int i = 0; i < kStripTiles * kSteps; ++i) {
      const int tile = i / kSteps, step = i % kSteps, at = step * kStepNumbers + tile * kTileRows;
      scales[tile][step] = load<float2>(numbers + at);
      if (kHasMinimums) minimums[tile][step] = load<float2>(numbers + at + kStripRows);
    }
    x += chunk_ * sizeof(QuantizedChunk);
    const char* const own_codes = x + staged_offset(row_pair()) + quarter() * sizeof(uint4);
    const char* const own_scales = x + staged_offset(2 * quarter()) + offsetof(QuantizedChunk, scales);
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      if (group && group % kAtOnce == 0 && group * kPassTokens >= tokens) break;
      const int at = staged_offset(group * kPassTokens);
      const auto codes = load<Several<uint32_t, kRuns>>(own_codes + at);
      using Numbers = Several<float, kHasMinimums && kStep == kBlockColumns ? 4 : 2>;
      const Numbers first = load<Numbers>(own_scales + at), second = load<Numbers>(own_scales + at + staged_offset(1));
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        const int block = step * kStep / kBlockColumns;
        const float2 x_scale = {first.at[block], second.at[block]};
        [[maybe_unused]] float2 offset;
        if constexpr (kHasMinimums && kStep == kBlockColumns) {
          offset = {first.at[2 + block], second.at[2 + block]};
        } else if constexpr (kHasMinimums) {
          const float4 sums = dots(uint2{0x01010101, 0x01010101}, codes.at[step]);
          offset = {-(x_scale.x * sums.x), -(x_scale.y * sums.y)};
        }
#pragma unroll
        for (int tile = 0; tile < kStripTiles; ++tile) {
          const uint2* const own = weights_[tile];
          float4 dot;
          if constexpr (kStep == kBlockColumns) {
            dot = dots(own[2 * step], own[2 * step + 1], codes.at[2 * step], codes.at[2 * step + 1]);
          } else {
            dot = dots(own[step], codes.at[step]);
          }
          // This is add_step, with the minimum's factor computed once for all of a token's rows.
          float4& sum = products[group][tile];
          const float2 scale = scales[tile][step];
          sum = {fmaf(dot.x, scale.x * x_scale.x, sum.x), fmaf(dot.y, scale.x * x_scale.y, sum.y),
                 fmaf(dot.z, scale.y * x_scale.x, sum.z), fmaf(dot.w, scale.y * x_scale.y, sum.w)};
          if constexpr (kHasMinimums) {
            const float2 minimum = minimums[tile][step];
            sum = {fmaf(minimum.x, offset.x, sum.x), fmaf(minimum.x, offset.y, sum.y), fmaf(minimum.y, offset.x, sum.z),
                   fmaf(minimum.y, offset.y, sum.w)};
          }
        }
      }
    }
  }

  const StripCells& cells_;
  const int chunk_;
  uint2 weights_[kStripTiles][kRuns];  // the thread's quad of each run, for its two rows
};

}  // namespace jmo
