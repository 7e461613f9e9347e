#include "cpu/bandwidth.h"

#include <cstring>
#include <utility>

#include "store/memory.h"

namespace jmo {
namespace {

constexpr size_t kBlock = 8 << 20;
constexpr Seconds kRound(0.1);

// One word of each cache line is enough to bring the line in.
uint64_t read_block(const char* start) {
  uint64_t sum = 0;
  for (size_t at = 0; at < kBlock; at += 64) {
    __builtin_prefetch(start + at + 2048, 0, 2);
    sum += *reinterpret_cast<const uint64_t*>(start + at);
  }
  return sum;
}

// The best of three rounds in which `threads` threads each call `body` on block after block.
template <class Body>
double best_rate(int threads, size_t blocks, Body body, size_t block = kBlock) {
  double best = 0;
  std::atomic<size_t> next = 0;
  for (int round = 0; round < 3; ++round) {
    const size_t before = next;
    const auto start = Clock::now();
    std::vector<std::thread> team;
    for (int thread = 0; thread < threads; ++thread) {
      team.emplace_back([&, thread] {
        while (Clock::now() - start < kRound) body(thread, next++ % blocks * block);
      });
    }
    for (std::thread& thread : team) thread.join();
    best = std::max(best, (next - before) * block / Seconds(Clock::now() - start).count());
  }
  return best;
}

}  // namespace

Bandwidths measure_bandwidths(Backend& backend, int threads, size_t bytes) {
  const size_t blocks = std::max<size_t>(1, bytes / kBlock);
  const Memory host = map_pages(blocks * kBlock);
  std::memset(host.get(), 1, blocks * kBlock);
  std::atomic<uint64_t> sink = 0;
  const auto read = [&](int, size_t at) { sink += read_block(host.get() + at); };
  const double memory = best_rate(threads, blocks, read);
  if (!backend.is_gpu()) return {memory, 0, memory};

  const Memory pin = backend.pin(host.get(), blocks * kBlock), device = backend.allocate(kBlock);
  const std::unique_ptr<Stream> stream = backend.new_stream();
  std::shared_ptr<Event> last = stream->record();
  std::string failure;
  const auto upload = [&](int, size_t at) {
    try {
      stream->copy(device.get(), host.get() + at, kBlock);
      std::exchange(last, stream->record())->wait(Seconds(10), "a copy");  // One ahead, so PCIe never idles.
    } catch (const Error& error) {
      failure = error.what();
    }
  };
  const double pcie = best_rate(1, blocks, upload);
  const double together = best_rate(
      threads + 1, blocks, [&](int thread, size_t at) { thread == 0 ? upload(thread, at) : read(thread, at); });
  last->wait(Seconds(10), "a copy");
  if (!failure.empty()) throw Error("", failure);
  return {memory, pcie, together};
}

double measure_disk(File& file) {
  constexpr size_t kThreads = 16, kLargestRead = 1 << 20, kStride = 7919;  // a prime, which scatters the reads
  const size_t size = file.size(), block = std::min(kLargestRead, size), room = kLargestRead + 2 * File::kAlignment;
  if (!size) throw Error("an empty file cannot show the speed of its disk");
  const Memory buffers = map_pages(kThreads * room);
  std::vector<std::string> failures(kThreads);
  const auto read = [&](int thread, size_t at) {
    try {
      file.read_direct(buffers.get() + thread * room, at * kStride % (size / block * block), block);
    } catch (const Error& error) {
      failures[thread] = error.what();
    }
  };
  const double rate = best_rate(kThreads, size / block, read, block);
  if (const std::string failure = std::ranges::max(failures); !failure.empty()) throw Error("", failure);
  return rate;
}

}  // namespace jmo
