// Where an expert lies on disk, and how it is read in pieces that any threads may take at once.
#pragma once

#include <variant>
#include <vector>

#include "formats/packing.h"
#include "store/backend.h"

namespace jmo {

// A record, byte for byte, from a multiple of File::kAlignment.
struct RecordInFile {
  std::shared_ptr<File> file;
  int64_t start;
};

// A checkpoint's own tensors are converted as they are read, so nothing is written to disk for them.
using StoredExpert = std::variant<ExpertSource, RecordInFile>;

// Rows of one part, or bytes of a RecordInFile.
struct ReadPiece {
  int part;
  size_t first, count;
};

std::vector<ReadPiece> cut_into_pieces(const Shape& shape, const Kind& kind, const StoredExpert& expert);

// One for each thread.
class PieceReader {
 public:
  explicit PieceReader(Backend& backend) : backend_(backend) {}

  // `record` starts at a multiple of File::kAlignment, and has room up to the next one after its end.
  void read(const Shape& shape, const Kind& kind, const StoredExpert& expert, ReadPiece piece, char* record);

 private:
  Tensor in_memory(Tensor tensor);
  char* take_buffer(size_t bytes);

  Backend& backend_;
  Memory buffer_;
  size_t used_ = 0;
  std::vector<Memory> oversized_;
};

}  // namespace jmo
