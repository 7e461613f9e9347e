// How a warp reads packed weights: it copies a cell (see formats/tiles.h) to shared memory as it is stored, and decodes
// it from there.
//
// Threads are laid out as mma has them. A thread has the two neighbouring rows that row_pair() numbers, and the quarter
// of the columns that quarter() numbers.
#pragma once

#include "cuda/codebook_quads.cuh"
#include "formats/int8_activations.h"

namespace jmo {

__device__ __forceinline__ unsigned row_pair() { return lane() / 4; }
__device__ __forceinline__ unsigned quarter() { return lane() % 4; }

__device__ __forceinline__ char* shared_memory() {
  extern __shared__ uint4 dynamic_shared[];
  return reinterpret_cast<char*>(dynamic_shared);
}

template <class To, class From>
__device__ __forceinline__ To bits_as(From from) {
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

// Returns the value, but hides it from the optimiser. Otherwise the compiler hoists the set-up for every format out of
// a loop, runs it for all of them, and runs out of registers.
template <class T>
__device__ __forceinline__ T unknown(T value) {
  uint32_t bits = bits_as<uint32_t>(value);
  asm volatile("" : "+r"(bits));
  return bits_as<T>(bits);
}

// For each code, the bits of an offset that swizzled() may flip, in units of 32 bytes. A codebook's cell needs no
// swizzle, since all four quarters read the same words.
JMO_SHARED constexpr Digits<Code, 2> swizzle_masks() {
  return Digits<Code, 2>([](Code code) {
    return has_codebook(code) ? 0 : is_integer(code) ? 1 - bits_of(code) % 2 : bits_of(code) == 16 ? 3 : 0;
  });
}

// Where a byte of a cell's codes lies in shared memory. Without the swizzle, the quarters' reads would have bank
// conflicts.
__device__ __forceinline__ unsigned swizzled(Code code, unsigned offset) {
  constexpr Digits<Code, 2> kMasks = swizzle_masks();
  return offset ^ (offset >> 2 & 32 * kMasks[code]);
}

// The whole warp calls it, to start a cell's copy to shared memory. `most` is an upper bound on the cell's bytes. The
// copies carry no cache hint, since with one ptxas 13.0 can emit an illegal instruction.
__device__ __forceinline__ void start_copy(const Cell& cell, int most, char* to, bool paced = false) {
  constexpr int kStep = 16 * 32, kAtOnce = 9 * kStep;
  const unsigned own = unknown(16 * lane());
  // For a whole cell of a known format, the first test is a constant, and mostly true.
  const auto is_before = [&](int at, int end) { return at + kStep <= end || int(own) < end - at; };
  const char* const from = cell.start + own;
  char* const for_codes = to + swizzled(cell.format.code, own);
#pragma unroll 1
  for (int first = 0; first < most; first += kAtOnce) {
#pragma unroll
    for (int at = first, i = 0; i < kAtOnce; i += kStep, at += kStep) {
      if (at < most && is_before(at, cell.bytes()))
        copy_async((is_before(at, cell.scales_offset()) ? for_codes : to + own) + at, from + at, true);
      if (at < most && paced) pace_copies();
    }
  }
}

// Prefetches a tile's columns from `first` to before `end` into the L2 cache.
__device__ __forceinline__ void prefetch(const Tile& tile, int first, int end) {
  if (first >= end) return;
  for (int at = tile.offset(first) + 128 * lane(), stop = tile.offset(end); at < stop; at += 128 * 32) {
    prefetch_to_l2(tile.start + at);
  }
}

// Replaces four codes, a byte each, by their values in the code's table. prmt picks from only eight bytes, so both
// halves of the table are looked up, and each code's top bit chooses between them.
template <Code kCode>
__device__ __forceinline__ uint32_t look_up(uint32_t codes) {
  if constexpr (!has_table(kCode)) return codes;
  constexpr Table kTable = traits_of(kCode).table;
  const auto word = [&](int i) {
    const uint8_t* bytes = kTable.value + 4 * i;
    return bytes[0] | bytes[1] << 8 | bytes[2] << 16 | uint32_t(bytes[3]) << 24;
  };
  const uint32_t nibbles = __byte_perm(codes | codes >> 4, 0, 0x20), low = nibbles & 0x7777;
  return __byte_perm(__byte_perm(word(0), word(1), low), __byte_perm(word(2), word(3), low),
                     0x3210 | (nibbles >> 1 & 0x4444));
}

// A cell in shared memory, with its scales and minimums as floats.
struct WarpCell : Cell {
  const float *scales, *minimums;
  const uint32_t* codebook = nullptr;  // its copy in shared memory, if there is one

  // Converts the scales and minimums to `floats`. The whole warp calls it, once the cell has arrived.
  __device__ __forceinline__ void open(float* floats) {
    float* second = floats + groups() * kTileRows;
#pragma unroll 1
    for (int group = row_pair(); group < groups(); group += 8) {
      const int at = group * kTileRows + 4 * quarter();
      read_scales<4>(group, group + 1, 1, 4 * quarter(), floats + at, second + at);
    }
    scales = floats, minimums = second;
    __syncwarp();
  }

  __device__ __forceinline__ float2 at(const float* numbers, int column) const {
    return load<float2>(numbers + (column >> format.group_shift) * kTileRows + 2 * row_pair());
  }

  // The values of the codes of a chunk's quad, plus Format::zero: a byte each, and a word for each of the thread's
  // rows.
  template <Code kCode>
  __device__ __forceinline__ uint2 values(unsigned chunk, unsigned quad) const {
    if constexpr (has_codebook(kCode)) {
      const char* rows = start + 8 * row_pair();
      const unsigned block = 2 * chunk + quad / 8;
      return {codebook_quad<kCode>(codebook, rows, block, quad % 8),
              codebook_quad<kCode>(codebook, rows + 4, block, quad % 8)};
    } else {
      constexpr int kLow = low_bits(kCode), kHigh = bits_of(kCode) - kLow, kChunkBytes = chunk_bytes(kCode);
      const uint2 low = plane<kCode, kLow>(start + chunk * kChunkBytes, quad);
      uint2 high{};
      if constexpr (kHigh > 0) high = plane<kCode, kHigh>(start + chunk * kChunkBytes + 2 * kLow * kLineBytes, quad);
      return {look_up<kCode>(low.x | high.x << kLow), look_up<kCode>(low.y | high.y << kLow)};
    }
  }

  // The weights of the thread's two rows in the quad at `column`, or in half of one.
  template <Code kCode, int kCount>
  __device__ __forceinline__ void weights(unsigned column, float (&to)[2][kCount]) const {
    const unsigned byte = kCount == 4 ? 0 : column & 2, in_group = kCount == 4 ? column : column & ~(kRunColumns - 1u);
    if constexpr (is_integer(kCode)) {
      const uint2 bytes = values<kCode>(column / kChunkColumns, column / 4 % 16);
      const float2 scale = at(scales, in_group), minimum = format.has_minimums() ? at(minimums, in_group) : float2{};
      const float zero = 0x1p23f + format.zero;
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        to[0][i] = fmaf(scale.x, from_bits(__byte_perm(bytes.x, 0x4b000000, 0x7440 + byte + i)) - zero, -minimum.x);
        to[1][i] = fmaf(scale.y, from_bits(__byte_perm(bytes.y, 0x4b000000, 0x7440 + byte + i)) - zero, -minimum.y);
      }
    } else {
      constexpr int kBytes = bits_of(kCode) / 8;
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        const auto pair = load<Several<char, 2 * kBytes>>(
            start + swizzled(kCode, ((column + i) * kTileRows + 2 * row_pair()) * kBytes));
        if constexpr (kCode == Code::kE4m3) {
          const float2 scale = at(scales, in_group);
          to[0][i] = scale.x * from_float16(e4m3_as_float16(pair.at[0]));
          to[1][i] = scale.y * from_float16(e4m3_as_float16(pair.at[1]));
        } else {
          to[0][i] = read_as_float(DType(kCode), &pair, 0), to[1][i] = read_as_float(DType(kCode), &pair, 1);
        }
      }
    }
  }

 private:
  // As read_plane, in the GPU's 32-bit words.
  template <Code kCode, int kBits>
  __device__ __forceinline__ static uint2 plane(const char* start, unsigned quad) {
    constexpr uint32_t kMask = 0x01010101u * ((1 << kBits) - 1);
    const unsigned line = quad % (2 * kBits), within = swizzled(kCode, line % 4 * kLineBytes + 8 * row_pair());
    const uint2 words = load<uint2>(start + line / 4 * 4 * kLineBytes + within);
    const unsigned shift = quad / (2 * kBits) * kBits;
    return {words.x >> shift & kMask, words.y >> shift & kMask};
  }
};

}  // namespace jmo
