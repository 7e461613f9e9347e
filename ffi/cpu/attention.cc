// Attention on the CPU workers. A query meets its keys page by page, so prefill and decode give it the same bits.
#include <algorithm>
#include <cmath>
#include <utility>

#include "base/exact_mode.h"
#include "cpu/dense.h"

namespace jmo {
namespace {

constexpr int kQueries = 32;  // in a piece: they share each page while it is in the processor's cache

float softplus(float x) { return std::max(x, 0.f) + std::log1p(std::exp(-std::abs(x))); }

// The workers read the KV cache in place. All else is the work's own, since a late worker could outlive XLA's buffers.
struct AttentionWork final : Work {
  explicit AttentionWork(const Attention& given)
      : attention(given),
        rows(size_t(given.sequences) * given.tokens * given.heads),
        queries(DType::kFloat32, rows, given.key_size),
        sums(rows * given.value_size),
        softmaxes(rows),
        biases(given.biases, given.biases + rows * given.reach) {
    attention.biases = biases.data();
    queries.fill(given.dtype, given.queries, rows, given.key_size);
    for (size_t row = 0; row < rows; ++row) {
      // A sink is a key whose value is zero.
      softmaxes[row] = {given.sinks ? given.sink_of(row) : -1e30f, given.sinks ? 1.f : 0.f,
                        &sums[row * given.value_size]};
    }
    for (int sequence = 0; sequence < given.sequences; ++sequence) {
      const int start = given.starts[sequence], count = given.counts[sequence], real = count * given.group();
      const int first_page = given.first_visible(start) / kPageTokens, page_zero = int(pages.size()) - first_page;
      for (int base = first_page * kPageTokens; count && base < start + count; base += kPageTokens)
        pages.push_back(given.pages.page(given.page_of(sequence, base)));
      for (int kv_head = 0; kv_head < given.kv_heads; ++kv_head) {
        for (int first = 0; first < real; first += kQueries) {
          pieces.push_back({sequence, start, page_zero, kv_head, first, std::min(first + kQueries, real)});
        }
      }
    }
  }

  int next_phase(int) override { return std::exchange(started, true) ? 0 : pieces.size(); }

  void run(const Kernels& kernels, int index) override {
    const auto [sequence, start, page_zero, kv_head, first, end] = pieces[index];
    const auto position = [&, start = start](int query) { return start + query / attention.group(); };
    const int first_page = attention.first_visible(position(first)) / kPageTokens;
    std::vector<float> widened(attention.pages.block ? 2 * kPageTokens * attention.key_size : 0);
    for (int base = first_page * kPageTokens; base <= position(end - 1); base += kPageTokens) {
      const int oldest = std::max(attention.first_visible(position(first)) - base, 0);
      const int rows = std::min(position(end - 1) + 1 - base, kPageTokens);
      const KeysAndValues page = open(pages[page_zero + base / kPageTokens], kv_head, oldest, rows, widened.data());
      for (int query = first; query < end; ++query) {
        const int from = std::max(base, attention.first_visible(position(query)));
        const int count = std::min(base + kPageTokens, position(query) + 1) - from;
        if (count <= 0) continue;
        const size_t row = attention.row_of(sequence, kv_head, query);
        KeysAndValues seen = page;
        const int skipped = (from - base) * page.key_size * size_of(page.dtype);
        seen.count = count, seen.keys += skipped, seen.values += skipped;
        float own_biases[kPageTokens];
        if (attention.reach) {
          for (int k = 0; k < count; ++k) own_biases[k] = attention.bias_of(row, position(query) - from - k);
          seen.biases = own_biases;
        }
        kernels.attend(queries.floats(row), attention.scale, seen, softmaxes[row]);
      }
    }
  }

  // One KV head's part of a page. Int8 rows, from `first` to before `end`, are widened once for all a piece's queries.
  KeysAndValues open(char* page, int kv_head, int first, int end, float* widened) const {
    const Pages& own = attention.pages;
    const auto rows_of = [&](int plane, int place) -> const char* {
      if (!own.block) return page + own.offset_of(plane, 0);
      float* const to = widened + place * kPageTokens * own.columns;
      for (int row = first; row < end; ++row) own.read(page, plane, row, to + row * own.columns);
      return reinterpret_cast<const char*>(to);
    };
    const int of_values = attention.plane_of_values(kv_head);
    const char* const keys = rows_of(kv_head, 0);
    return {own.block ? DType::kFloat32 : own.dtype,
            end,
            own.columns,
            attention.value_size,
            keys,
            of_values == kv_head ? keys : rows_of(of_values, 1)};
  }

  struct Piece {
    int sequence, start;
    int page_zero;  // where `pages` would have the sequence's first
    int kv_head, first, end;
  };

  Attention attention;
  const size_t rows;
  std::vector<char*> pages;  // that each sequence's queries see, in order
  Activations queries;
  std::vector<float> sums;
  std::vector<OnlineSoftmax> softmaxes;
  std::vector<float> biases;
  std::vector<Piece> pieces;
  bool started = false;
};

}  // namespace

void run_attention_on_cpu(const Attention& attention, Workers& workers) {
  if (attention.slots) throw Error("attention on the CPU takes no list of slots");
  const auto work = std::make_shared<AttentionWork>(attention);
  workers.run(work);
  const ExactMode exact;
  const int size = attention.value_size;
  for (size_t row = 0; row < work->rows; ++row) {
    const auto [peak, total, sums] = work->softmaxes[row];
    const float share = total == 0 ? 0 : 1 / total;
    for (int c = 0; c < size; ++c) sums[c] *= share;
    for (int c = 0; attention.gates && c < size; ++c) {
      const float gate = attention.gates[row * size + c];
      sums[c] = attention.softplus_gates ? sums[c] * softplus(gate) : sums[c] / (1 + exponential(-gate));
    }
    round_row(attention.output_dtype, sums, size, attention.output, row * size);
  }
}

}  // namespace jmo
