// Brings a hosted call's routing to the host: at once, or whenever the device gets to the call.
#pragma once

#include <deque>
#include <mutex>
#include <vector>

#include "store/backend.h"

namespace jmo {

struct CallRouting {
  int32_t layer;
  int top_k;
  std::vector<int32_t> ids;
  std::vector<float> weights;
  uint64_t captured_calls = UINT64_MAX;  // that ran before it; by default, all so far
};

class Readback {
 public:
  // A routing that the device is to write to pinned memory.
  struct Pending {
    int layer, top_k, choices;
    Memory memory;
    RoutingCopy for_device;
    std::shared_ptr<Event> written;
    bool awaited = false;
  };

  Readback(Backend& backend, const View& view, Workers& workers) : backend_(backend), view_(view), workers_(workers) {}

  // Waits for all the work before the call.
  CallRouting read(const Call& call, Stream& compute);

  // Null if there is no room, or no pinned memory.
  std::shared_ptr<Pending> reserve(const Call& call, int layer);
  // Unless it is to be `awaited`, take_arrived() hands it over.
  void expect(const std::shared_ptr<Pending>& pending, std::shared_ptr<Event> written, bool awaited);
  CallRouting await(const Pending& pending);
  // In the order of their calls. It never waits.
  std::vector<CallRouting> take_arrived();
  // Whether the device has nothing left to write.
  bool idle();

 private:
  void await_device(Event& event);

  Backend& backend_;
  const View& view_;
  Workers& workers_;
  std::mutex mutex_;
  Memory pages_, pin_;  // in this order, so that the pin goes first
  size_t used_ = 0;     // It returns to zero when nothing refers to the pages.
  std::deque<std::shared_ptr<Pending>> expected_;
};

}  // namespace jmo
