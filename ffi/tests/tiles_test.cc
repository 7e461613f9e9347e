// Every tier that this processor runs, in every format, against a scalar statement of the order in formats/tiles.h.
#include <cmath>
#include <random>

#include "cpu/tiers.h"
#include "tests/fixture.h"

namespace jmo::test {
namespace {

constexpr int kRows = 2 * kTileRows;

// Random codes. Every byte of a number is between 0x30 and 0x3f, which is a modest value of any kind but e8m0.
std::vector<char> random_tiles(Format format, int columns) {
  Matrix matrix = make_matrix(format, kRows, columns);
  std::vector<char> bytes(matrix.bytes(kRows));
  matrix.start = bytes.data();
  std::minstd_rand random;
  for (char& byte : bytes) byte = (format.scale == Number::kE8m0 ? 0x78 : 0x30) + random() % 16;
  for (int index = 0; index < kRows / kTileRows; ++index) {
    const Tile tile = matrix.tile(index);
    for (int column = 0; column < columns; column += tile.cell_columns()) {
      const Cell cell = tile.cell(column);
      char* codes = const_cast<char*>(cell.start);
      for (int i = 0; i < cell.scales_offset(); ++i) codes[i] = random() >> 8 & (is_integer(format.code) ? 0xff : 0xbf);
      if (!has_codebook(format.code)) continue;
      // Their scales may hold signs, and any bits will do but those of the factor's exponent.
      const bool spread = format.factor == Number::kSpreadFloat16;
      for (int i = cell.scales_offset(); i < cell.scales_end(); ++i)
        codes[i] = random() >> 8 & (spread && i % 4 == 3 ? 0x7f : 0xff);
    }
  }
  return bytes;
}

float float_product(const Cell& cell, int row, const float* x) {
  float sums[4] = {}, run[kRunColumns];
  for (int c = 0; c < cell.columns; ++c) {
    if (c % kRunColumns == 0) read_run({cell.format, cell.columns, cell.start}, row, c, run);
    sums[c / 4 % 4] = fmaf(run[c % kRunColumns], x[c], sums[c / 4 % 4]);
  }
  return (sums[0] + sums[1]) + (sums[2] + sums[3]);
}

float integer_product(const Cell& cell, int row, const float* x) {
  // Without scales, and so in a cell of the codes alone, a weight is its code's value.
  const Tile bare{{cell.format.code, true, int(cell.format.zero)}, cell.columns, cell.start};
  const int step = cell.format.group_shift == 4 ? 16 : 32;
  float product = 0, run[kRunColumns];
  for (int first = 0; first < cell.columns; first += step) {
    float largest = 0, scale, minimum = 0;
    for (int c = first / 32 * 32; c < first / 32 * 32 + 32; ++c) largest = std::max(largest, std::abs(x[c]));
    int dot = 0, sum = 0;
    for (int c = first; c < first + step; ++c) {
      if (c % kRunColumns == 0) read_run(bare, row, c, run);
      const int code = std::nearbyint(x[c] * (127 / largest));
      dot += int(run[c % kRunColumns]) * code, sum += code;
    }
    const int group = first >> cell.format.group_shift;
    cell.read_scales<1>(group, group + 1, 1, row, &scale, &minimum);
    const float x_scale = largest * (1.f / 127);
    product = fmaf(dot, scale * x_scale, product);
    if (cell.format.has_minimums()) product = fmaf(-minimum, x_scale * sum, product);
  }
  return product;
}

float ordered_product(const Tile& tile, int row, const float* x, bool int8) {
  float total = 0;
  for (int first = 0, segment = segment_columns(tile.columns); first < tile.columns; first += segment) {
    float sum = 0;
    for (int c = first; c < std::min(first + segment, tile.columns); c += tile.cell_columns()) {
      sum += (int8 ? integer_product : float_product)(tile.cell(c), row, x + c);
    }
    total += sum;
  }
  return total;
}

void check_tiers(const std::string& name, Format format, int columns, int tokens, bool int8) {
  const std::vector<char> tiles = random_tiles(format, columns);
  const std::vector<char> bytes = random_array(DType::kFloat32, tokens * columns + kRows, 1, tokens);
  std::vector<float> x(bytes.size() / sizeof(float)), expected;
  memcpy(x.data(), bytes.data(), bytes.size());
  std::fill_n(x.begin(), 32, -3.f);  // All at the largest code, which is what could overflow 16 bits.
  Matrix matrix = make_matrix(format, kRows, columns);
  matrix.start = tiles.data(), matrix.bias = &x[tokens * columns];
  for (int i = 0; i < tokens * kTileRows; ++i) {
    const int row = i % kTileRows;
    expected.push_back(ordered_product(matrix.tile(1), row, &x[i / kTileRows * columns], int8) +
                       matrix.bias[kTileRows + row]);
    CHECK(std::isfinite(expected.back()), name);
  }
  const std::vector<std::string> tiers = available_tiers();
  for (size_t i = 0; i < tiers.size() * (has_codebook(format.code) && int8 ? kLookups : 1); ++i) {
    const std::string& tier = tiers[i % tiers.size()];
    const Lookup lookup = Lookup(i / tiers.size());
    std::vector<float> y(expected.size(), NAN);
    std::vector<float*> out;
    Inputs inputs(find_kernels(tier, lookup), DType::kFloat32, int8, Inputs::new_version());
    for (int t = 0; t < tokens; ++t)
      inputs.add(reinterpret_cast<char*>(&x[t * columns])), out.push_back(&y[t * kTileRows]);
    inputs.project(matrix, kTileRows, kTileRows, out.data());
    CHECK(!memcmp(y.data(), expected.data(), y.size() * sizeof(float)), tier, ", ", name, ", ", tokens, " by ", columns,
          int8 ? " in int8" : "", ", lookup ", int(lookup));
  }
}

TEST(tiers_multiply_tiles_in_the_stated_order) {
  for (int index = 0; index < kPackings; ++index) {
    const std::string name = packing_at(index).name;
    if (name.ends_with("_blocks") || name.starts_with("gptq") || name == "awq4")
      continue;  // Others have their formats.
    const Format format =
        Packing::named(name, name == "uint4" ? 16 : 128, DType::kFloat16, name.starts_with("uint")).format;
    for (int int8 = 0; int8 <= is_integer(format.code); ++int8) {
      const int short_cell = has_codebook(format.code) ? 0 : kChunkColumns;
      check_tiers(name, format, 2304 + short_cell, 1, int8);
      check_tiers(name, format, 256 + short_cell, 23, int8);
    }
  }
}

// The GPU finds a common format by comparing the two.
TEST(a_formats_bits_are_those_in_memory) {
  for (int index = 0; index < kPackings; ++index) {
    const Format format = Packing::named(packing_at(index).name, 256, DType::kFloat16, true).format;
    CHECK(format.bits() == load<uint32_t>(&format), packing_at(index).name);
  }
}

TEST(a_code_without_a_kernel_is_refused) {
  CHECK_THROWS(with_code(Code(31), [](auto) {}), "code 31");
  CHECK_THROWS(Packing::named("q9_k", 0, DType::kFloat32, false), "q9_k");
}

}  // namespace
}  // namespace jmo::test
