#include "store/ngram_table.h"

#include "base/exact_mode.h"

namespace jmo {
namespace {

constexpr int kTokensAtOnce = 64;

struct Row {
  const File* file;
  int64_t start;  // as in Tensor
};

Row find_row(const NgramTable& table, int64_t index) {
  for (const Tensor& part : table.parts) {
    if (index < part.rows) return {part.file.get(), part.start + index * part.row_stride * size_of(part.dtype)};
    index -= part.rows;
  }
  throw Error("an n-gram's row lies past the end of its table");
}

void add_rows_of(const NgramTable& table, const int32_t* ngram, std::vector<Row>& rows) {
  const int heads = table.sizes.size() / (table.order() - 1);
  uint64_t hash = uint64_t(ngram[0]) * table.multipliers[0];
  for (int back = 1; back < table.order(); ++back) {
    hash ^= uint64_t(ngram[back]) * table.multipliers[back];
    for (int head = (back - 1) * heads; head < back * heads; ++head) {
      const int64_t rest = int64_t(hash) % table.sizes[head];
      rows.push_back(find_row(table, table.offsets[head] + (rest < 0 ? rest + table.sizes[head] : rest)));
    }
  }
}

// The rows are scattered, so all are asked for before any is read. A disk then reads them at once, and reads no more.
std::vector<char> gather(const std::vector<Row>& rows, size_t row_bytes) {
  for (const Row& row : rows) {
    if (row.file) row.file->expect(row.start, row_bytes);
  }
  std::vector<char> bytes(rows.size() * row_bytes);
  for (size_t r = 0; r < rows.size(); ++r) {
    if (char* const to = &bytes[r * row_bytes]; rows[r].file) {
      rows[r].file->read(to, rows[r].start, row_bytes);
    } else {
      memcpy(to, reinterpret_cast<const char*>(rows[r].start), row_bytes);
    }
  }
  return bytes;
}

std::vector<float> decode(const NgramTable& table, const std::vector<char>& bytes, int rows) {
  const DType dtype = table.parts[0].dtype;
  std::vector<float> values(size_t(rows) * table.columns);
  if (!table.blocks) {
    for (size_t i = 0; i < values.size(); ++i) {
      values[i] = dtype == DType::kByte ? from_float16(e4m3_as_float16(bytes[i])) * 256.f
                                        : read_as_float(dtype, bytes.data(), i);
    }
    return values;
  }
  const int row_bytes = table.parts[0].columns;
  const Tensor stored{dtype, rows, row_bytes, row_bytes, 1, nullptr, reinterpret_cast<int64_t>(bytes.data())};
  Matrix matrix{table.blocks->format, int(round_up(rows, kTileRows)), int(round_up(table.columns, kSums))};
  std::vector<char> tiles(matrix.bytes(matrix.rows));
  matrix.start = tiles.data();
  PartSource{*table.blocks, stored}.write(rows, table.columns, matrix);
  for (size_t i = 0; i < values.size(); i += kRunColumns) matrix.read(i / table.columns, i % table.columns, &values[i]);
  return values;
}

}  // namespace

void NgramTable::look_up(const int32_t* ngrams, int count, DType dtype, void* to) const {
  const ExactMode exact;
  for (int first = 0; first < count; first += kTokensAtOnce) {
    std::vector<Row> rows;
    for (int token = first; token < std::min(count, first + kTokensAtOnce); ++token)
      add_rows_of(*this, ngrams + size_t(token) * order(), rows);
    const size_t row_bytes = size_t(parts[0].columns) * size_of(parts[0].dtype);
    const std::vector<float> values = decode(*this, gather(rows, row_bytes), rows.size());
    for (size_t i = 0; i < values.size(); ++i)
      write_rounded(dtype, to, int64_t(first) * width() + i, values[i] * scale);
  }
}

}  // namespace jmo
