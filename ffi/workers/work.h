// What the CPU workers compute: work in phases, each cut into pieces that any thread may take.
#pragma once

#include <memory>
#include <span>
#include <vector>

#include "protocol/call.h"
#include "workers/cpu_kernels.h"

namespace jmo {

class Work {
 public:
  virtual ~Work() = default;
  // Starts the next phase and returns its number of pieces, or zero at the end. A mailbox's work may also return
  // kNotYet, to be asked again.
  static constexpr int kNotYet = -1;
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

 private:
  Floats memory_;
  DType dtype_ = DType::kFloat32;
  size_t stride_ = 0;
};

// Up to kTokensAtOnce rows of activations, ready for any matrix. A thread has one at a time.
class Inputs {
 public:
  // With `int8`, matrices of integer codes meet the rows quantized. A row must not change while `version` is the same.
  Inputs(const Kernels& kernels, DType dtype, bool int8, uint64_t version)
      : kernels_(kernels), dtype_(dtype), int8_(int8), version_(version) {}
  static uint64_t new_version();

  void add(const char* row) { rows_[tokens_++] = row; }
  // See Kernels::project.
  void project(const Matrix& matrix, int first, int rows, float* const* out);

 private:
  const Kernels& kernels_;
  const DType dtype_;
  const bool int8_;
  const uint64_t version_;
  int tokens_ = 0;
  const char* rows_[kTokensAtOnce];
};

// The dtype in which the CPU multiplies: bfloat16 for a large call on plain bfloat16 matrices if the kernels have it,
// and otherwise float32. bfloat16 rounds differently from a GPU, so the CPU must then compute the whole call.
DType activation_dtype(const Kernels& kernels, bool plain_bfloat16, DType x_dtype, int tokens);

void round_row(DType dtype, const float* from, int columns, void* to, size_t start);

// Cuts rows into pieces: large ones first, which stream well, then small ones, so that all threads end together.
class Cut {
 public:
  Cut() = default;
  // `rows` may span several matrices shaped like `like`. Each stands for `copies` rows of weights, as one of gate and
  // one of up.
  Cut(int64_t rows, const Matrix& like, int copies, int threads);
  int pieces() const { return large_pieces_ + (rows_ - large_pieces_ * large_ + small_ - 1) / small_; }
  int64_t start(int piece) const;

 private:
  int64_t rows_ = 0, large_ = 1, small_ = 1;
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
  uint64_t version_ = 0;  // of the phase's Inputs
  Cut cut_;
};

}  // namespace jmo
