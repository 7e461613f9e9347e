// The core's one exception, and the time limits that bound every wait.
#pragma once

#include <chrono>
#include <sstream>
#include <stdexcept>

#include "base/portable.h"

namespace jmo {

class Error : public std::runtime_error {
 public:
  template <class... Pieces>
  explicit Error(const char* first, const Pieces&... rest) : std::runtime_error(join(first, rest...)) {}

 private:
  template <class... Pieces>
  static std::string join(const Pieces&... pieces) {
    std::ostringstream text;
    (text << ... << pieces);
    return text.str();
  }
};

using Clock = std::chrono::steady_clock;
using Seconds = std::chrono::duration<double>;

inline uint64_t now_ns() {
  return std::chrono::duration_cast<std::chrono::nanoseconds>(Clock::now().time_since_epoch()).count();
}

// Counts waiting time towards a limit. One gap between two calls of over() counts for at most an eighth of the limit,
// since a long gap means that the whole process was stopped, as by Ctrl-Z.
class StallTimer {
 public:
  JMO_SHARED StallTimer(uint64_t limit_ns, uint64_t now_ns) : limit_(limit_ns), looked_(now_ns) {}

  JMO_SHARED void renew() { waited_ = 0; }
  JMO_SHARED uint64_t waited_ns() const { return waited_; }
  JMO_SHARED bool over(uint64_t now_ns) {
    waited_ += now_ns - looked_ < limit_ / 8 ? now_ns - looked_ : limit_ / 8;
    looked_ = now_ns;
    return waited_ > limit_;
  }

 private:
  uint64_t limit_, looked_, waited_ = 0;
};

}  // namespace jmo
