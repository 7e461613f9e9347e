// What the CPU workers compute: work in phases, each cut into pieces that any thread may take.
#pragma once

#include <memory>
#include <span>
#include <vector>

#include "core/call.h"
#include "cpu/kernels.h"

namespace jmo {

class Work {
 public:
  virtual ~Work() = default;
  // Starts the next phase and returns its number of pieces, or zero at the end.
  virtual int next_phase(int threads) = 0;
  virtual void run(const Kernels& kernels, int piece) = 0;
};

// Uninitialised floats that start on a cache line.
using Floats = std::shared_ptr<float[]>;
Floats make_floats(size_t count);

// Pads each row with zeros to `stride`.
void widen_rows(DType dtype, const void* from, int rows, int columns, float* to, int stride);
void round_row(DType dtype, const float* from, int columns, void* to, size_t start);

// The most tokens that a piece hands to the kernels in one go.
constexpr int kTokensAtOnce = 48;

// How many of `rows` make a piece: several pieces a thread, so that all end together.
int rows_per_piece(int64_t rows, int threads);

// Whole experts for all their tokens, each row read once. Rows of x, hidden and y are padded.
class ExpertWork final : public Work {
 public:
  explicit ExpertWork(const Shape& shape) : shape_(shape) {}
  // The caller fills x and the tasks.
  static std::shared_ptr<ExpertWork> with_buffers(const Shape& shape, const Call& call,
                                                  std::span<const uint32_t> order);

  int next_phase(int threads) override;
  void run(const Kernels& kernels, int piece) override;

  int top_k = 1;
  std::vector<Task> tasks;
  std::vector<uint32_t> order;
  Floats x;       // by token
  Floats hidden;  // by position in `order`
  Floats y;       // by choice

 private:
  const Shape shape_;
  int phase_ = 0, rows_ = 0, pieces_per_task_ = 0;
};

}  // namespace jmo
