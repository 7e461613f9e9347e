// Every form in which a file may hold packed weights. Python's lists, and the formats for which the GPU has code of
// their own (cuda/common_formats.cuh), are made from this table.
#pragma once

#include <string_view>

#include "formats/format.h"

namespace jmo {

// How a file lays out its codes.
enum class CodeOrder { kFloats, kRows, kSignedRows, kBlocks, kGptq, kAwq };

// A row of one of GGUF's types is a run of blocks, each with its scales inside.
struct GgufType {
  int number = -1, columns = 1, bytes = 0;
};

// See `Packed` in store/packed.py for the names and their arrays.
struct NamedPacking {
  const char* name;
  Format format;
  CodeOrder order;
  GgufType gguf = {};

  // Its arrays decide its groups, its scales' dtype and whether it has zero points.
  JMO_SHARED constexpr bool is_grouped() const { return order != CodeOrder::kFloats && format.scale == Number::kNone; }
};

constexpr int kPackings = 37;

JMO_SHARED constexpr NamedPacking packing_at(int index) {
  using enum Code;
  using enum CodeOrder;
  constexpr Number kNone = Number::kNone, kF16 = Number::kFloat16, kBf16 = Number::kBFloat16, kI8 = Number::kInt8;
  constexpr Number kOdd = Number::kOddNibble, kTop = Number::kOddTopNibble, kTriple = Number::kOddTriple;
  constexpr Format kMxfp4{kE2m1, true, 12, 5, Number::kE8m0};
  constexpr Format kNvfp4{kE2m1, true, 12, 4, Number::kE4m3, kNone, Number::kSharedFloat32};
  constexpr NamedPacking kTable[] = {
      {"int8", {kUint8, true, 128, 6, kBf16}, kSignedRows},
      {"int4", {kUint4, true, 8, 5, kBf16}, kSignedRows},
      {"fp8", {kE4m3, true, 0, 7, Number::kSharedFloat32}, kRows},
      {"mxfp4", kMxfp4, kRows},
      {"nvfp4", kNvfp4, kRows},
      {"float32", {kFloat32, true}, kFloats, {0, 1, 4}},
      {"float16", {kFloat16, true}, kFloats, {1, 1, 2}},
      {"bfloat16", {kBFloat16, true}, kFloats, {30, 1, 2}},
      {"q8_0", {kUint8, true, 128, 5, kF16}, kBlocks, {8, 32, 34}},
      {"q4_0", {kUint4, true, 8, 5, kF16}, kBlocks, {2, 32, 18}},
      {"q4_1", {kUint4, true, 0, 5, kF16, kF16}, kBlocks, {3, 32, 20}},
      {"q5_0", {kUint5, true, 16, 5, kF16}, kBlocks, {6, 32, 22}},
      {"q5_1", {kUint5, true, 0, 5, kF16, kF16}, kBlocks, {7, 32, 24}},
      {"q2_0", {kUint2, true, 1, 6, kF16}, kBlocks, {42, 64, 18}},
      {"q2_k", {kUint2, true, 0, 4, Number::kLowNibble, Number::kHighNibble, kF16}, kBlocks, {10, 256, 84}},
      {"q3_k", {kUint3, true, 4, 4, kI8, kNone, kF16}, kBlocks, {11, 256, 110}},
      {"q4_k", {kUint4, true, 0, 5, kI8, kI8, kF16}, kBlocks, {12, 256, 144}},
      {"q5_k", {kUint5, true, 0, 5, kI8, kI8, kF16}, kBlocks, {13, 256, 176}},
      {"q6_k", {kUint6, true, 32, 4, kI8, kNone, kF16}, kBlocks, {14, 256, 210}},
      {"iq1_s", {kIq1s, true, 9, 5, kTriple, kNone, kF16}, kBlocks, {19, 256, 50}},
      {"iq1_m", {kIq1m, true, 9, 4, kTriple, kNone, Number::kSpreadFloat16}, kBlocks, {29, 256, 56}},
      {"iq2_xxs", {kIq2xxs, true, 43, 5, kTop, kNone, kF16}, kBlocks, {16, 256, 66}},
      {"iq2_xs", {kIq2xs, true, 43, 4, kOdd, kNone, kF16}, kBlocks, {17, 256, 74}},
      {"iq2_s", {kIq2s, true, 43, 4, kOdd, kNone, kF16}, kBlocks, {22, 256, 82}},
      {"iq3_xxs", {kIq3xxs, true, 31, 5, kTop, kNone, kF16}, kBlocks, {18, 256, 98}},
      {"iq3_s", {kIq3s, true, 15, 5, kOdd, kNone, kF16}, kBlocks, {21, 256, 110}},
      {"iq4_nl", {kIq4, true, 128, 5, kF16}, kBlocks, {20, 32, 18}},
      {"iq4_xs", {kIq4, true, 128, 5, kI8, kNone, kF16}, kBlocks, {23, 256, 136}},
      {"mxfp4_blocks", kMxfp4, kBlocks, {39, 32, 17}},
      {"nvfp4_blocks", kNvfp4, kBlocks, {40, 64, 36}},
      {"uint4", {kUint4, true, 8}, kRows},
      {"uint8", {kUint8, true, 128}, kRows},
      {"int8_groups", {kUint8, true, 128}, kSignedRows},
      {"fp8_groups", {kE4m3, true}, kRows},
      {"gptq4", {kUint4, true, 8}, kGptq},
      {"gptq8", {kUint8, true, 128}, kGptq},
      {"awq4", {kUint4, true, 8}, kAwq},
  };
  static_assert(sizeof kTable / sizeof *kTable == kPackings);
  return kTable[index];
}

constexpr NamedPacking packing_named(std::string_view name) {
  for (int index = 0; index < kPackings; ++index) {
    if (name == packing_at(index).name) return packing_at(index);
  }
  throw Error("no packing is named ", name);
}

}  // namespace jmo
