#include "pool/page_copier.h"

#include <cstring>
#include <future>

#include "store/memory.h"

namespace jmo {
namespace {

constexpr size_t kMostChannels = 6, kBufferBytes = 2 << 20;

}  // namespace

void PageCopier::copy(std::span<const Copy> copies, Direction direction) {
  std::lock_guard lock(mutex_);
  if (copies.empty()) return;
  // Without a GPU, all memory is ordinary.
  const bool is_direct = direction == Direction::kOnDevice || !backend_.is_gpu();
  const size_t count = is_direct ? 1 : std::min(copies.size(), kMostChannels);
  while (channels_.size() < count) channels_.push_back({backend_.new_stream()});
  ++unfinished_;
  if (is_direct) {
    for (const auto& [to, from, bytes] : copies) channels_[0].stream->copy(to, from, bytes);
    finish(*channels_[0].stream);
  } else {
    std::atomic<size_t> next = 0;
    const auto serve = [&](Channel& channel) {
      for (size_t i; (i = next++) < copies.size();) pass_through(channel, copies[i], direction);
    };
    std::vector<std::future<void>> threads;
    for (size_t i = 0; i < count; ++i) threads.push_back(std::async(std::launch::async, serve, std::ref(channels_[i])));
    for (std::future<void>& thread : threads) thread.get();
  }
  --unfinished_;
}

void PageCopier::pass_through(Channel& channel, Copy copy, Direction direction) {
  if (!channel.buffer) {
    channel.buffer = map_pages(kBufferBytes);
    channel.pin = backend_.pin(channel.buffer.get(), kBufferBytes);  // A refusal costs only speed.
  }
  char* const buffer = channel.buffer.get();
  const bool is_upload = direction == Direction::kToDevice;
  for (size_t at = 0; at < copy.bytes; at += kBufferBytes) {
    const size_t bytes = std::min(kBufferBytes, copy.bytes - at);
    if (is_upload) std::memcpy(buffer, copy.from + at, bytes);
    channel.stream->copy(is_upload ? copy.to + at : buffer, is_upload ? buffer : copy.from + at, bytes);
    finish(*channel.stream);
    if (!is_upload) std::memcpy(copy.to + at, buffer, bytes);
  }
}

}  // namespace jmo
