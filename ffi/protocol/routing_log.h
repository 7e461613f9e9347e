// Collects what the routers chose. It is only advice: when nobody reads it, it loses calls and counts them.
#pragma once

#include <cstdint>
#include <mutex>
#include <span>
#include <vector>

#include "protocol/protocol.h"

namespace jmo {

// Mirrors placement.Usage.
struct Usage {
  std::vector<int32_t> call_layer, call_tokens, call, token, expert;
  std::vector<float> weight;
};

class RoutingLog {
 public:
  explicit RoutingLog(const View& view) : view_(view) {}

  // Logs a hosted call. Captured calls log to the board's ring instead, so the first `captured_calls` of those are read
  // first, to keep the order. Returns how many of the call's choices name one of the layer's `experts`.
  size_t add(int layer, int experts, int top_k, std::span<const int32_t> ids, std::span<const float> weights,
             uint64_t captured_calls = UINT64_MAX);
  Usage take();
  uint64_t lost();

 private:
  void read_ring(uint64_t end = UINT64_MAX);
  size_t append(int layer, int experts, int top_k, std::span<const int32_t> ids, std::span<const float> weights);

  const View& view_;
  std::mutex mutex_;
  Usage usage_;
  uint64_t next_ = 0, lost_ = 0;
};

}  // namespace jmo
