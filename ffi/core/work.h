// What the CPU workers compute: work in phases, each cut into pieces that any thread may take.
#pragma once

#include <memory>
#include <span>
#include <vector>

#include "core/call.h"
#include "core/cpu_kernels.h"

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

// The rows that a matrix is multiplied by: float32 or, for Kernels::project_bfloat16, bfloat16.
class Activations {
 public:
  Activations() = default;
  Activations(Floats memory, int columns) : memory_(std::move(memory)), stride_(columns * sizeof(float)) {}
  Activations(DType dtype, size_t rows, int columns);

  DType dtype() const { return dtype_; }
  char* row(size_t index) const { return reinterpret_cast<char*>(memory_.get()) + index * stride_; }
  float* floats(size_t index) const { return reinterpret_cast<float*>(row(index)); }
  // Converts `rows` rows, and pads each with zeros.
  void fill(DType from_dtype, const void* from, int rows, int columns);
  // See Kernels::project. `rows_of_this` are from row().
  void project(const Kernels& kernels, const Matrix& matrix, int first, int rows, const char* const* rows_of_this,
               float* const* out, int tokens) const;

 private:
  Floats memory_;
  DType dtype_ = DType::kFloat32;
  size_t stride_ = 0;
};

// bfloat16 for a large bfloat16 call, if the kernels have it. The CPU must then compute the whole call.
DType activation_dtype(const Kernels& kernels, Format format, DType x_dtype, int tokens);

void round_row(DType dtype, const float* from, int columns, void* to, size_t start);

// The most tokens that a piece hands to the kernels in one go.
constexpr int kTokensAtOnce = 48;

// Cuts rows into pieces: large ones first, which stream well, then small ones, so that all threads end together.
class Cut {
 public:
  static constexpr int kStep = 4;  // rows

  Cut() = default;
  Cut(int64_t rows, size_t row_bytes, int threads);
  int pieces() const { return large_pieces_ + (rows_ - large_pieces_ * large_ + small_ - 1) / small_; }
  int64_t start(int piece) const;

 private:
  int64_t rows_ = 0, large_ = kStep, small_ = kStep;
  int large_pieces_ = 0;
};

// Whole experts for all their tokens, each row read once. Rows of x, hidden and y are padded.
class ExpertWork : public Work {
 public:
  explicit ExpertWork(const Shape& shape) : shape_(shape) {}
  // With buffers of its own. The caller fills x and the tasks.
  ExpertWork(const Shape& shape, const Call& call, std::span<const uint32_t> order, DType dtype = DType::kFloat32);

  int next_phase(int threads) override;
  void run(const Kernels& kernels, int piece) override;

  int top_k = 1;
  std::vector<Task> tasks;
  std::vector<uint32_t> order;
  Activations x;       // by token
  Activations hidden;  // by position in `order`
  Floats y;            // by choice

 protected:
  const Shape shape_;

 private:
  void run_rows(const Kernels& kernels, const Task& task, int first, int rows);

  int phase_ = 0;
  Cut cut_;
};

}  // namespace jmo
