// How a captured call computes the CPU workers' share itself, when a watchdog will not let it wait for them. That
// happens about once each time the process is suspended, and takes tens of milliseconds, so the code is simple and not
// tuned.
#pragma once

#include "formats/ordered_product.h"
#include "protocol/captured.h"

namespace jmo {

// Padded rows of the call's own: x by token, and the others by choice. The device's experts are done with `hidden`.
struct ExpertRows {
  const float* x;
  float *hidden, *y;
};

// What the group shares meanwhile.
struct Takeover {
  static constexpr int kPieceRows = 128;

  Reply reply;
  uint32_t piece;
};

// Computes one of a choice's values, after down or before it, from the record in pinned memory.
JMO_SHARED void compute_row(const View& view, const Call& call, const Task& task, ExpertRows rows, int choice,
                            bool is_down, int row) {
  const Shape& shape = view.shape;
  if (row >= (is_down ? shape.padded_hidden() : task.padded_width)) return;
  float* const hidden = rows.hidden + size_t(choice) * shape.padded_width();
  const float* const x = is_down ? hidden : rows.x + size_t(choice / call.top_k) * shape.padded_hidden();
  float before = 0, last = 0;
  for (int part = is_down ? kDown : shape.first_part(); part <= (is_down ? kDown : kUp); ++part) {
    const char* const start = view.record_for_device(in_store(task.part[part]));
    const Matrix matrix = shape.matrix(part, task.format[part], task.padded_width, start);
    before = last, last = ordered_product(matrix, row, x, shape.int8_activations);
  }
  if (is_down) {
    rows.y[size_t(choice) * shape.padded_hidden() + row] = last;
  } else {
    hidden[row] = shape.activation.gated ? shape.activation(before, last) : shape.activation.of(last);
  }
}

// Any number of groups may call it at once. They take pieces of work in order, and wait only for pieces that a running
// group has taken, so they cannot deadlock. If the workers answer meanwhile, it stops with their answer in `own.reply`.
// Otherwise `own.reply` stays Answer::kLate, and rows.y is complete.
template <class ThreadGroup>
JMO_SHARED void take_over(ThreadGroup group, const View& view, const Call& call, Plan& plan, ExpertRows rows,
                          Takeover& own) {
  constexpr int kRows = Takeover::kPieceRows;
  const uint32_t up_each = (view.shape.padded_width() + kRows - 1) / kRows, ups = up_each * call.choices();
  const uint32_t down_each = (view.shape.padded_hidden() + kRows - 1) / kRows, all = ups + down_each * call.choices();
  group.each(1, [&](int) {
    atomic::store(view.control->overdue[plan.ticket.lane], plan.ticket.number);
    atomic::fence();  // Pairs with the fence in enter_lane.
  });
  for (;;) {
    group.each(1, [&](int) {
      own.reply = look_for_reply(view, plan.ticket.lane, plan.ticket.number);
      if (own.reply.answer != Answer::kLate) return;
      own.piece = atomic::add(plan.pieces_taken, 1u);
      const uint32_t needed = own.piece < ups ? 0 : own.piece < all ? ups : all;
      while (atomic::load(plan.pieces_done) < needed) group.pause();  // Pairs with the fence below.
    });
    if (own.reply.answer != Answer::kLate || own.piece >= all) return;
    const bool is_down = own.piece >= ups;
    const uint32_t index = own.piece - is_down * ups, each = is_down ? down_each : up_each, choice = index / each;
    group.each(call.routes[choice] == Route::kCpu ? kRows : 0, [&](int i) {
      compute_row(view, call, plan.task[choice], rows, choice, is_down, index % each * kRows + i);
    });
    group.each(1, [&](int) { atomic::fence(), atomic::add(plan.pieces_done, 1u); });
  }
}

}  // namespace jmo
