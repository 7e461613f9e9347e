#include "store/stored_expert.h"

#include <cstring>
#include <utility>

#include "store/memory.h"

namespace jmo {
namespace {

// Small enough for one expert to fill a disk's queue, and large enough for its full speed.
constexpr size_t kPieceBytes = 256 << 10;
constexpr size_t kRowStep = 128;  // whole tiles, and whole blocks of the rows that share a scale
constexpr size_t kBufferBytes = 4 << 20;

int rows_of(const Shape& shape, const Kind& kind, int part) { return part == kDown ? shape.hidden : kind.width; }
int columns_of(const Shape& shape, const Kind& kind, int part) { return part == kDown ? kind.width : shape.hidden; }

// In a transposed matrix, any few rows span nearly all of it.
bool lies_by_rows(const PartSource& source) {
  const CodeOrder order = source.packing.order;
  return order != CodeOrder::kAwq && order != CodeOrder::kGptq &&
         source.weights.row_stride >= source.weights.column_stride;
}

void keep_rows(Tensor& tensor, int first, int end) {
  tensor.start += first * tensor.row_stride * size_of(tensor.dtype);
  tensor.rows = end - first;
}

void keep_rows(PartSource& source, int first, int end, int columns) {
  keep_rows(source.weights, first, end);
  const auto scale_row = [&](int row) { return source.packing.scale_shape(row, columns).value()[0]; };
  if (source.scales) keep_rows(*source.scales, scale_row(first), scale_row(end));
  if (source.zeros) keep_rows(*source.zeros, scale_row(first), scale_row(end));
}

}  // namespace

std::vector<ReadPiece> cut_into_pieces(const Shape& shape, const Kind& kind, const StoredExpert& expert) {
  std::vector<ReadPiece> pieces;
  const auto cut = [&](int part, size_t all, size_t each) {
    for (size_t first = 0; first < all; first += each) pieces.push_back({part, first, std::min(each, all - first)});
  };
  const auto* const source = std::get_if<ExpertSource>(&expert);
  if (!source) cut(0, kind.record_bytes(), kPieceBytes);
  for (int part = shape.first_part(); source && part < kParts; ++part) {
    const size_t rows = rows_of(shape, kind, part), count = (kind.part_bytes(part) + kPieceBytes - 1) / kPieceBytes;
    cut(part, rows, lies_by_rows((*source)[part]) ? round_up((rows + count - 1) / count, kRowStep) : rows);
  }
  return pieces;
}

void PieceReader::read(const Shape& shape, const Kind& kind, const StoredExpert& expert, ReadPiece piece,
                       char* record) {
  if (const auto* const whole = std::get_if<RecordInFile>(&expert)) {
    backend_.read(*whole->file, record + piece.first, whole->start + piece.first, piece.count);
    return;
  }
  PartSource source = std::get<ExpertSource>(expert)[piece.part];
  const int rows = rows_of(shape, kind, piece.part), columns = columns_of(shape, kind, piece.part);
  const int first = piece.first, end = first + piece.count;
  if (end - first < rows) keep_rows(source, first, end, columns);
  used_ = 0;
  source.weights = in_memory(source.weights);
  for (std::optional<Tensor>* tensor : {&source.scales, &source.zeros}) {
    if (*tensor) *tensor = in_memory(**tensor);
  }
  char* const start = record + kind.offset[piece.part];
  const Matrix whole = shape.matrix(piece.part, kind, start);
  // The last piece also has the padding and the bias.
  source.write(end - first, columns,
               {whole.format, (end < rows ? end : whole.rows) - first, whole.columns, start + whole.bytes(first)});
  if (end == rows) source.write_bias(shape, kind, piece.part, start);
  oversized_.clear();
}

// Reads a tensor into this reader's buffer. It bypasses the page cache, where a second copy would only take RAM from
// the records.
Tensor PieceReader::in_memory(Tensor tensor) {
  const size_t bytes = tensor.span_bytes();
  char* const buffer = take_buffer(round_up(bytes, File::kAlignment) + 2 * File::kAlignment);
  char* start = backend_.read(*tensor.file, buffer, tensor.start, bytes);
  if ((start - buffer) % size_of(tensor.dtype)) start = static_cast<char*>(std::memmove(buffer, start, bytes));
  tensor.file = nullptr, tensor.start = reinterpret_cast<intptr_t>(start);
  return tensor;
}

char* PieceReader::take_buffer(size_t bytes) {
  if (used_ + bytes > kBufferBytes) return oversized_.emplace_back(map_pages(bytes)).get();
  if (!buffer_) buffer_ = map_pages(kBufferBytes);
  return buffer_.get() + std::exchange(used_, used_ + bytes);
}

}  // namespace jmo
