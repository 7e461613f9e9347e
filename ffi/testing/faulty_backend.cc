#include "testing/faulty_backend.h"

#include <pthread.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstring>
#include <random>
#include <utility>

namespace jmo {
namespace {

void sleep_us(int us) { std::this_thread::sleep_for(std::chrono::microseconds(us)); }

// Hands its work to the real stream from a thread, one item at a time.
class FaultyStream final : public Stream {
 public:
  FaultyStream(std::unique_ptr<Stream> real, Faults& faults) : real_(std::move(real)), faults_(faults) {}

  void copy(void* to, const void* from, size_t bytes) override {
    if (faults_.copies_until_failure >= 0 && faults_.copies_until_failure-- == 0)
      throw Error("a copy failed: injected");
    queue_.push([=, this] {
      if (const int most = faults_.copy_delay_us; most || faults_.hold_copies) {
        const std::vector<char> nan(bytes, char(0xff));
        real_->copy(to, nan.data(), bytes);
        drain();
        sleep_us(random_() % (most + 1));
        while (faults_.hold_copies) sleep_us(200);
      }
      real_->copy(to, from, bytes);
      drain();
    });
  }

  std::shared_ptr<Event> record() override {
    const auto event = std::make_shared<HostEvent>();
    queue_.push([event] { event->set(); });
    return event;
  }

  void wait_for(const std::shared_ptr<Event>& event) override {
    queue_.push([event] { event->wait(Seconds::max(), "an event"); });
  }

 private:
  void drain() { real_->record()->wait(Seconds::max(), "a copy"); }

  const std::unique_ptr<Stream> real_;
  Faults& faults_;
  std::minstd_rand random_;
  JobQueue queue_{1};
};

// A caller's stream whose copies do not block: they happen only once it is asked for an event.
class DeferringStream final : public Stream {
 public:
  DeferringStream(std::unique_ptr<Stream> real, Faults& faults) : real_(std::move(real)), faults_(faults) {}

  void copy(void* to, const void* from, size_t bytes) override {
    while (faults_.hold_caller) sleep_us(200);
    deferred_.push_back([=, this] { real_->copy(to, from, bytes); });
  }
  std::shared_ptr<Event> record() override {
    if (faults_.hold_caller) return std::make_shared<HostEvent>();
    for (const auto& copy : std::exchange(deferred_, {})) copy();
    return real_->record();
  }
  void wait_for(const std::shared_ptr<Event>& event) override { real_->wait_for(event); }

 private:
  const std::unique_ptr<Stream> real_;
  Faults& faults_;
  std::vector<std::function<void()>> deferred_;
};

// Maps the same pages at a second address.
Memory alias_of(char* start, size_t bytes) {
  const int file = memfd_create("alias", 0), access = PROT_READ | PROT_WRITE;
  void* alias = file < 0 || ftruncate(file, bytes) ? MAP_FAILED : mmap(nullptr, bytes, access, MAP_SHARED, file, 0);
  if (alias != MAP_FAILED) memcpy(alias, start, bytes);
  const bool mapped = alias != MAP_FAILED && mmap(start, bytes, access, MAP_SHARED | MAP_FIXED, file, 0) == start;
  close(file);
  if (!mapped) throw Error("cannot map ", bytes, " bytes twice");
  return Memory(static_cast<char*>(alias), [=](char* at) { munmap(at, bytes); });
}

class FaultyKernels final : public Kernels {
 public:
  FaultyKernels(const Kernels& real, Faults& faults) : real_(real), faults_(faults) {}

  void project(const Matrix& matrix, int first, int rows, const float* const* x, float* const* out,
               int tokens) const override {
    inject_faults();
    real_.project(matrix, first, rows, x, out, tokens);
  }
  void project_integers(const Matrix& matrix, int first, int rows, const Int8Cell* const* x, float* const* out,
                        int tokens) const override {
    inject_faults();
    real_.project_integers(matrix, first, rows, x, out, tokens);
  }
  void quantize(const float* x, int columns, Int8Cell* to) const override { real_.quantize(x, columns, to); }
  bool has_bfloat16() const override { return real_.has_bfloat16(); }
  void project_bfloat16(const Matrix& matrix, int first, int rows, const char* const* x, float* const* out,
                        int tokens) const override {
    inject_faults();
    real_.project_bfloat16(matrix, first, rows, x, out, tokens);
  }
  void activate(const Activation& activation, const float* gate, const float* up, float* out, int n) const override {
    real_.activate(activation, gate, up, out, n);
  }
  void accumulate(float weight, const float* y, float* sum, int n) const override {
    real_.accumulate(weight, y, sum, n);
  }
  void attend(const float* query, float scale, const KeysAndValues& cached, OnlineSoftmax& softmax) const override {
    real_.attend(query, scale, cached, softmax);
  }

 private:
  void inject_faults() const {
    char name[16];
    pthread_getname_np(pthread_self(), name, sizeof name);
    const bool is_worker = std::strcmp(name, "moe-worker") == 0;
    if (const int delay = faults_.piece_delay_us) sleep_us(delay);
    while (is_worker && faults_.hold_workers) sleep_us(200);
    if (is_worker && faults_.workers_throw) throw Error("injected");
  }

  const Kernels& real_;
  Faults& faults_;
};

class FaultyBackend final : public Backend {
 public:
  FaultyBackend(std::shared_ptr<Backend> real, std::shared_ptr<Faults> faults)
      : real_(std::move(real)), faults_(std::move(faults)) {}

  const Kernels& kernels(const std::string& tier) override {
    return kernels_.emplace_back(real_->kernels(tier), *faults_);
  }

  Memory pin(char* start, size_t bytes) override {
    if (faults_->pins_until_refusal == 0) return nullptr;
    if (faults_->pins_until_refusal > 0) --faults_->pins_until_refusal;
    if (!faults_->shift_addresses) return real_->pin(start, bytes);
    shifted_.emplace_back(start, bytes);
    const Memory alias = alias_of(start, bytes);
    const auto both = std::make_shared<std::pair<Memory, Memory>>(alias, real_->pin(alias.get(), bytes));
    return {both, both->second.get()};
  }

  char* read(File& file, char* buffer, int64_t offset, size_t bytes) override {
    if (faults_->hold_reads) memset(buffer, 0xff, bytes);
    while (faults_->hold_reads) sleep_us(200);
    return real_->read(file, buffer, offset, bytes);
  }

  std::unique_ptr<Stream> new_stream() override {
    return std::make_unique<FaultyStream>(real_->new_stream(), *faults_);
  }

  bool is_gpu() const override { return real_->is_gpu(); }
  bool has_watchdog() const override { return faults_->watchdog || real_->has_watchdog(); }
  size_t free_bytes() override { return real_->free_bytes(); }
  Memory allocate(size_t bytes) override { return real_->allocate(bytes); }
  std::unique_ptr<Stream> stream_of(const View& view, const Call& call) override {
    return std::make_unique<DeferringStream>(real_->stream_of(view, call), *faults_);
  }
  std::shared_ptr<Event> edit(const View& view, const Edit& edit, Receipt* receipt) override {
    return real_->edit(view, edit, receipt);
  }
  Counters counters(const View& view) override { return real_->counters(view); }
  void run_captured(const View& view, const Call& call, Workers& workers) override {
    const auto protect = [&](int access) {
      for (const auto& [start, bytes] : shifted_) mprotect(start, bytes, access);
    };
    if (faults_->hide_host_addresses) protect(PROT_NONE);
    real_->run_captured(view, call, workers);
    if (faults_->hide_host_addresses) protect(PROT_READ | PROT_WRITE);
  }
  std::unique_ptr<Evaluation> evaluate(const View& view, const Call& call, const Kind& kind, const RoutingCopy& routing,
                                       Workers& workers) override {
    return real_->evaluate(view, call, kind, routing, workers);
  }
  void poison(const Shape& shape, const Call& call) override { real_->poison(shape, call); }

 private:
  const std::shared_ptr<Backend> real_;
  const std::shared_ptr<Faults> faults_;
  std::deque<FaultyKernels> kernels_;
  std::vector<std::pair<char*, size_t>> shifted_;
};

}  // namespace

std::shared_ptr<Backend> make_faulty_backend(std::shared_ptr<Backend> real, std::shared_ptr<Faults> faults) {
  return std::make_shared<FaultyBackend>(std::move(real), std::move(faults));
}

}  // namespace jmo
