// All that the core asks of a device. The CPU and CUDA backends implement it, and tests inject faults through it.
#pragma once

#include <algorithm>
#include <atomic>
#include <functional>
#include <memory>
#include <span>
#include <string>

#include "base/error.h"
#include "base/file.h"
#include "base/threads.h"
#include "protocol/sorted_choices.h"
#include "workers/cpu_kernels.h"

namespace jmo {

class Workers;

// A point in a stream.
class Event {
 public:
  virtual ~Event() = default;
  // Whether the work before it is over, well or badly. Once true, that work touches no memory.
  virtual bool done() = 0;
  // Once done: what went wrong, or nothing.
  virtual std::string failure() = 0;
  // Once done: the time from an earlier event of the same stream.
  virtual Seconds since(Event& earlier) = 0;

  void wait(Seconds limit, const char* what) {
    if (!poll_until(limit, [&] { return done(); })) throw Error(what, " did not finish in ", limit.count(), " s");
    if (const std::string reason = failure(); !reason.empty()) throw Error(what, " failed: ", reason);
  }
};

// An event that a host thread sets.
class HostEvent final : public Event {
 public:
  void set(std::string failure = {}) {
    failure_ = std::move(failure);
    time_ = Clock::now();
    done_ = true;  // Publishes the two fields above to done().
  }
  bool done() override { return done_; }
  std::string failure() override { return failure_; }
  Seconds since(Event& earlier) override { return time_ - static_cast<HostEvent&>(earlier).time_; }

 private:
  std::atomic<bool> done_ = false;
  std::string failure_;
  Clock::time_point time_;
};

// Background work between two events.
struct Transfer {
  std::shared_ptr<Event> begun, done;
};

// A queue of work that runs in order.
class Stream {
 public:
  virtual ~Stream() = default;
  virtual void copy(void* to, const void* from, size_t bytes) = 0;
  virtual std::shared_ptr<Event> record() = 0;
  // Later work starts after `event`.
  virtual void wait_for(const std::shared_ptr<Event>& event) = 0;
};

// Whether a GPU computes a call of this size with the CPU's bits, so that the two may share its misses. With int8
// activations it does at any size.
inline bool sums_like_the_cpu(const Shape& shape, const Kind& kind, int tokens) {
  constexpr int kMostFloatTokens = 64;
  const auto has_integers = [](Format format) { return is_integer(format.code); };
  return tokens <= kMostFloatTokens || (shape.int8_activations && std::ranges::any_of(kind.format, has_integers));
}

// How many choices the workers can take through a GPU's pinned exchange, which has a row for each.
inline uint32_t most_exchanged_choices(const Shape& shape) {
  return std::min<size_t>(4096, (32 << 20) / (shape.padded_hidden() * sizeof(float)));
}

// The arithmetic of one hosted call. Experts are named by their ids in its layer. Its destructor does not wait for the
// device.
class Evaluation {
 public:
  virtual ~Evaluation() = default;
  // Gives the number of choices of each expert, or an empty span while the host does not know them. The caller keeps
  // the array alive.
  virtual void note_counts(std::span<const uint32_t> counts) {}
  // Queues experts that are in slots or staging. They need not have been chosen.
  virtual void on_device(std::span<const Located> experts) = 0;
  // Any expert that is not named here reports Route::kResident.
  virtual void set_route(std::span<const int> experts, Route route) = 0;
  // Once, with the counts known: gives the workers the input of these experts. Returns a task for each, for the caller
  // to point at its record. `ids` are the call's, on the host.
  virtual std::vector<Task> prepare_cpu(std::span<const int> experts, std::span<const int32_t> ids) = 0;
  // Computes experts that are in host memory, and is done with their records when it returns. The calling thread runs
  // `meanwhile` before it helps the workers.
  virtual void on_cpu(std::span<const Task> tasks, const std::function<void()>& meanwhile) = 0;
  // The same for records that stay in place until the weighted sum is over, so it may return while the workers run.
  virtual void start_on_cpu(std::span<const Task> tasks, const std::function<void()>& meanwhile) {
    on_cpu(tasks, meanwhile);
  }
  // Queues the weighted sum.
  virtual void combine() = 0;
};

// Frees or unpins when the last copy goes.
using Memory = std::shared_ptr<char>;

class Backend {
 public:
  virtual ~Backend() = default;
  virtual bool is_gpu() const = 0;
  // See DeviceProfile.
  virtual bool has_watchdog() const = 0;
  // The CPU workers' arithmetic. An empty name gives the best tier.
  virtual const Kernels& kernels(const std::string& tier) = 0;

  // Of a GPU: what no process has taken.
  virtual size_t free_bytes() = 0;
  // Zeroed memory of the device.
  virtual Memory allocate(size_t bytes) = 0;
  // Lets the device reach host memory, at the address that the result points to. Returns null if the system refuses.
  virtual Memory pin(char* start, size_t bytes) = 0;
  // The store on disk reads through here, so that tests can hold a read.
  virtual char* read(File& file, char* buffer, int64_t offset, size_t bytes) {
    return file.read_direct(buffer, offset, bytes);
  }

  virtual std::unique_ptr<Stream> new_stream() = 0;
  virtual std::unique_ptr<Stream> stream_of(const View& view, const Call& call) = 0;

  // Runs apply_edit beside whatever else is running. Edits apply in the order given.
  virtual std::shared_ptr<Event> edit(const View& view, const Edit& edit, Receipt* receipt) = 0;

  // What captured calls have counted so far.
  virtual Counters counters(const View& view) = 0;

  virtual void run_captured(const View& view, const Call& call, Workers& workers) = 0;
  // Queues the sorting of the call's choices and, if `routing` has a place for them, their copy.
  virtual std::unique_ptr<Evaluation> evaluate(const View& view, const Call& call, const Kind& kind,
                                               const RoutingCopy& routing, Workers& workers) = 0;
  // The result of a call on a failed pool: NaN, and no choice left to the callback.
  virtual void poison(const Shape& shape, const Call& call) = 0;
};

// Defined by the cpu and cuda folders. In a build without CUDA, those that take a device throw.
std::shared_ptr<Backend> make_cpu_backend();
std::shared_ptr<Backend> make_cuda_backend(int device);
// As Linux names it, but for the case of its letters.
std::string cuda_bus_id(int device);
// That this was built with, such as 13000. Zero without CUDA.
int cuda_version();

}  // namespace jmo
