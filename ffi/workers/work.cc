#include "workers/work.h"

#include <algorithm>
#include <atomic>
#include <new>

namespace jmo {
namespace {

constexpr int kMostRows = 128;  // in one go through the kernels
constexpr size_t kLargestPiece = 512 << 10;

}  // namespace

Floats make_floats(size_t count) {
  constexpr std::align_val_t kLine{64};
  return Floats(static_cast<float*>(operator new(count * sizeof(float), kLine)),
                [](float* start) { operator delete(start, kLine); });
}

Activations::Activations(DType dtype, size_t rows, int columns)
    : memory_(make_floats(rows * columns * size_of(dtype) / sizeof(float))),
      dtype_(dtype),
      stride_(columns * size_of(dtype)) {}

void Activations::fill(DType from_dtype, const void* from, int rows, int columns) {
  const size_t bytes = columns * size_of(dtype_);
  with_dtype(from_dtype, [&](auto type) {
    for (int64_t r = 0; r < rows; ++r) {
      if (float* to = floats(r); from_dtype == dtype_) {
        memcpy(to, static_cast<const char*>(from) + r * bytes, bytes);
      } else {
        for (int c = 0; c < columns; ++c) to[c] = read_as_float(type, from, r * columns + c);
      }
      memset(row(r) + bytes, 0, stride_ - bytes);
    }
  });
}

uint64_t Inputs::new_version() {
  static std::atomic<uint64_t> last = 0;
  return ++last;
}

void Inputs::project(const Matrix& matrix, int first, int rows, float* const* out) {
  if (dtype_ == DType::kBFloat16) return kernels_.project_bfloat16(matrix, first, rows, rows_, out, tokens_);
  const float* x[kTokensAtOnce];
  for (int t = 0; t < tokens_; ++t) x[t] = reinterpret_cast<const float*>(rows_[t]);
  if (!int8_ || !is_integer(matrix.format.code)) return kernels_.project(matrix, first, rows, x, out, tokens_);
  // Each thread quantizes for itself, which is quicker than waiting for one to do it for all. Its next piece often has
  // the same rows.
  static thread_local struct {
    uint64_t version = 0;
    std::vector<const char*> rows;
    std::vector<Int8Cell> cells;
  } kept;
  const size_t cells = (matrix.columns + kCellColumns - 1) / kCellColumns;
  if (kept.version != version_ || !std::ranges::equal(kept.rows, std::span(rows_, tokens_))) {
    kept.cells.resize(std::max(kept.cells.size(), tokens_ * cells));
    kept.rows.assign(rows_, rows_ + tokens_), kept.version = version_;
    for (int t = 0; t < tokens_; ++t) kernels_.quantize(x[t], matrix.columns, &kept.cells[t * cells]);
  }
  const Int8Cell* quantized[kTokensAtOnce];
  for (int t = 0; t < tokens_; ++t) quantized[t] = &kept.cells[t * cells];
  kernels_.project_integers(matrix, first, rows, quantized, out, tokens_);
}

DType activation_dtype(const Kernels& kernels, bool plain_bfloat16, DType x_dtype, int tokens) {
  const bool narrow = tokens > kExactTokens && plain_bfloat16 && x_dtype == DType::kBFloat16;
  return narrow && kernels.has_bfloat16() ? DType::kBFloat16 : DType::kFloat32;
}

void round_row(DType dtype, const float* from, int columns, void* to, size_t start) {
  with_dtype(dtype, [=](auto type) {
    for (int c = 0; c < columns; ++c) write_rounded(type, to, start + c, from[c]);
  });
}

Cut::Cut(int64_t rows, const Matrix& like, int copies, int threads) : rows_(rows) {
  const int step = like.format.tiled ? kTileRows : 4;
  const size_t row_bytes = copies * like.bytes(step) / step;
  const auto in_steps = [=](int64_t count) { return std::max<int64_t>(1, count / step) * step; };
  large_ = in_steps(std::min<int64_t>(rows * 3 / 4 / threads, kLargestPiece / row_bytes));
  small_ = in_steps(large_ / 4);
  // The small pieces take a third of a large one's time at least, on every thread.
  large_pieces_ = std::max<int64_t>(0, (3 * rows - large_ * threads) / (3 * large_)) / threads * threads;
}

int64_t Cut::start(int piece) const {
  const int large = std::min(piece, large_pieces_);
  return std::min(rows_, large * large_ + (piece - large) * small_);
}

ExpertWork::ExpertWork(const Shape& shape, const Call& call, std::span<const uint32_t> order, DType dtype)
    : top_k(call.top_k),
      order(order.begin(), order.end()),
      x(dtype, call.tokens, shape.padded_hidden()),
      hidden(dtype, order.size(), shape.padded_width()),
      y(make_floats(size_t(call.choices()) * shape.padded_hidden())),
      shape_(shape) {}

int ExpertWork::next_phase(int threads) {
  phase_ = tasks.empty() ? 0 : (phase_ + 1) % 3;
  if (!phase_) return 0;
  version_ = Inputs::new_version();
  const Matrix matrix = shape_.matrix(phase_ == 1 ? kUp : kDown, tasks[0]);
  cut_ = Cut(int64_t(matrix.rows) * tasks.size(), matrix, phase_ == 1 ? kDown - shape_.first_part() : 1, threads);
  return cut_.pieces();
}

// The tasks' rows are numbered through, so a piece may span several.
void ExpertWork::run(const Kernels& kernels, int piece) {
  const int64_t per_task = phase_ == 1 ? tasks[0].padded_width : shape_.padded_hidden(), end = cut_.start(piece + 1);
  for (int64_t at = cut_.start(piece), rows; at < end; at += rows) {
    rows = std::min(end - at, per_task - at % per_task);
    run_rows(kernels, tasks[at / per_task], at % per_task, rows);
  }
}

void ExpertWork::run_rows(const Kernels& kernels, const Task& task, int first, int rows) {
  const size_t size = shape_.padded_hidden();
  float* out[kTokensAtOnce];
  for (uint32_t at = task.first, end = at + task.count; at < end; at += kTokensAtOnce) {
    const int tokens = std::min<int>(kTokensAtOnce, end - at);
    Inputs inputs(kernels, x.dtype(), shape_.int8_activations, version_);
    if (phase_ == 2) {
      for (int t = 0; t < tokens; ++t) inputs.add(hidden.row(at + t)), out[t] = &y[order[at + t] * size + first];
      inputs.project(shape_.matrix(kDown, task), first, rows, out);
      continue;
    }
    for (int t = 0; t < tokens; ++t) inputs.add(x.row(order[at + t] / top_k));
    for (int top = first; top < first + rows; top += kMostRows) {
      const int count = std::min(kMostRows, first + rows - top);
      alignas(64) float sums[2][kTokensAtOnce][kMostRows];
      for (int part = shape_.first_part(); part <= kUp; ++part) {
        for (int t = 0; t < tokens; ++t) out[t] = sums[part][t];
        inputs.project(shape_.matrix(part, task), top, count, out);
      }
      for (int t = 0; t < tokens; ++t) {
        float values[kMostRows];
        kernels.activate(shape_.activation, sums[kGate][t], sums[kUp][t], values, count);
        round_row(hidden.dtype(), values, count, hidden.row(at + t), top);
      }
    }
  }
}

}  // namespace jmo
