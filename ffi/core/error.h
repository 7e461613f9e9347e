// The core's one exception, and the time limits that bound every wait.
#pragma once

#include <chrono>
#include <sstream>
#include <stdexcept>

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

}  // namespace jmo
