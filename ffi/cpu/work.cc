#include "cpu/work.h"

#include <algorithm>
#include <new>

namespace jmo {
namespace {

constexpr int kMostRows = kSums;  // divides every padded size

}  // namespace

Floats make_floats(size_t count) {
  constexpr std::align_val_t kLine{64};
  return Floats(static_cast<float*>(operator new(count * sizeof(float), kLine)),
                [](float* start) { operator delete(start, kLine); });
}

void widen_rows(DType dtype, const void* from, int rows, int columns, float* to, int stride) {
  with_dtype(dtype, [=](auto type) {
    for (int64_t r = 0; r < rows; ++r) {
      for (int c = 0; c < columns; ++c) to[r * stride + c] = read_as_float(type, from, r * columns + c);
      std::fill(to + r * stride + columns, to + (r + 1) * stride, 0.f);
    }
  });
}

void round_row(DType dtype, const float* from, int columns, void* to, size_t start) {
  with_dtype(dtype, [=](auto type) {
    for (int c = 0; c < columns; ++c) write_rounded(type, to, start + c, from[c]);
  });
}

int rows_per_piece(int64_t rows, int threads) {
  int size = kMostRows;
  while (size > 4 && rows / size < 6 * threads) size /= 2;
  return size;
}

std::shared_ptr<ExpertWork> ExpertWork::with_buffers(const Shape& shape, const Call& call,
                                                     std::span<const uint32_t> order) {
  const auto work = std::make_shared<ExpertWork>(shape);
  work->top_k = call.top_k;
  work->order.assign(order.begin(), order.end());
  work->x = make_floats(size_t(call.tokens) * shape.padded_hidden());
  work->hidden = make_floats(order.size() * shape.padded_width());
  work->y = make_floats(size_t(call.choices()) * shape.padded_hidden());
  return work;
}

int ExpertWork::next_phase(int threads) {
  phase_ = tasks.empty() ? 0 : (phase_ + 1) % 3;
  if (!phase_) return 0;
  const int rows = shape_.rows(phase_ == 1 ? kGate : kDown);
  rows_ = rows_per_piece(int64_t(rows) * tasks.size(), threads);
  pieces_per_task_ = rows / rows_;
  return pieces_per_task_ * tasks.size();
}

void ExpertWork::run(const Kernels& kernels, int piece) {
  const Task& task = tasks[piece / pieces_per_task_];
  const int first = piece % pieces_per_task_ * rows_;
  const size_t width = shape_.padded_width(), size = shape_.padded_hidden();
  const float* in[kTokensAtOnce];
  float* out[kTokensAtOnce];
  for (uint32_t at = task.first, end = at + task.count; at < end; at += kTokensAtOnce) {
    const int tokens = std::min<int>(kTokensAtOnce, end - at);
    const auto project = [&](Part part) {
      kernels.project(shape_.matrix(part, task.part[part]), first, rows_, in, out, tokens);
    };
    if (phase_ == 2) {
      for (int t = 0; t < tokens; ++t) in[t] = &hidden[(at + t) * width], out[t] = &y[order[at + t] * size + first];
      project(kDown);
      continue;
    }
    alignas(64) float sums[2][kTokensAtOnce][kMostRows];
    for (const Part part : {kGate, kUp}) {
      for (int t = 0; t < tokens; ++t) in[t] = &x[order[at + t] / top_k * size], out[t] = sums[part][t];
      project(part);
    }
    for (int t = 0; t < tokens; ++t) {
      kernels.activate(shape_.activation, sums[kGate][t], sums[kUp][t], &hidden[(at + t) * width + first], rows_);
    }
  }
}

}  // namespace jmo
