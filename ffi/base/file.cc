#include "base/file.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <memory>

#include "base/arithmetic.h"
#include "base/error.h"

#ifdef __APPLE__
#define st_mtim st_mtimespec
#define st_ctim st_ctimespec
#endif

namespace jmo {
namespace {

constexpr int kSamples = 8;
constexpr int64_t kSampleBytes = 512;
constexpr size_t kLeastDirect = 64 << 10;  // bytes in a read that leaves the page cache out

// A thread's buffer for direct reads. It is in huge pages, since one request to a disk can name only so many scattered
// pages.
struct alignas(2 << 20) DirectBuffer {
  static constexpr size_t kRoom = (4 << 20) - 2 * File::kAlignment;

  DirectBuffer() {
#ifdef MADV_HUGEPAGE
    madvise(start, sizeof start, MADV_HUGEPAGE);
#endif
  }

  char start[kRoom + 2 * File::kAlignment];
};

int64_t nanoseconds(const timespec& time) { return int64_t(uint64_t(time.tv_sec) * 1'000'000'000 + time.tv_nsec); }

}  // namespace

File::File(std::string path, bool cached) : path_(std::move(path)), cached_(cached) {
  buffered_descriptor_ = open(path_.c_str(), O_RDONLY | O_CLOEXEC);
  if (buffered_descriptor_ < 0) throw Error("cannot open ", path_, ": ", std::strerror(errno));
#ifdef O_DIRECT
  direct_descriptor_ = open(path_.c_str(), O_RDONLY | O_CLOEXEC | O_DIRECT);
#endif
  direct_ = direct_descriptor_ >= 0;
  if (struct stat status; fstat(buffered_descriptor_, &status) == 0) {
    size_ = status.st_size;
    modified_ = nanoseconds(status.st_mtim);
    sampled_at_ = nanoseconds(status.st_ctim);
    sample_ = sample();
  }
}

File::~File() {
  close(buffered_descriptor_);
  if (direct_descriptor_ >= 0) close(direct_descriptor_);
}

int64_t File::size() const { return status().st_size; }

struct stat File::status() const {
  struct stat status;
  if (fstat(buffered_descriptor_, &status) != 0) throw Error("cannot read ", path_, ": ", std::strerror(errno));
  return status;
}

void File::read(char* to, int64_t offset, size_t bytes) const {
  if (cached_ || !direct_ || bytes < kLeastDirect) {
    read_at_least(buffered_descriptor_, to, offset, bytes, bytes);
    return;
  }
  static thread_local const auto buffer = std::make_unique<DirectBuffer>();
  for (size_t at = 0; at < bytes; at += DirectBuffer::kRoom) {
    const size_t count = std::min(DirectBuffer::kRoom, bytes - at);
    std::memcpy(to + at, read_direct(buffer->start, offset + at, count), count);
  }
}

void File::expect([[maybe_unused]] int64_t offset, [[maybe_unused]] size_t bytes) const {
#ifdef POSIX_FADV_WILLNEED
  posix_fadvise(buffered_descriptor_, offset, bytes, POSIX_FADV_WILLNEED);
#endif
}

char* File::read_direct(char* buffer, int64_t offset, size_t bytes) const {
  if (direct_) {
    const size_t lead = offset % kAlignment;
    if (read_at_least(direct_descriptor_, buffer, offset - lead, round_up(lead + bytes, kAlignment), lead + bytes)) {
      return buffer + lead;
    }
    direct_ = false;
  }
  read_at_least(buffered_descriptor_, buffer, offset, bytes, bytes);
  return buffer;
}

bool File::read_at_least(int descriptor, char* to, int64_t offset, size_t bytes, size_t needed) const {
  for (size_t have = 0; have < needed;) {
    const ssize_t got = pread(descriptor, to + have, bytes - have, offset + have);
    if (got > 0) {
      have += got;
    } else if (got == 0) {
      throw Error("", path_, " ends before byte ", offset + needed, "; was it changed while in use?");
    } else if (descriptor == direct_descriptor_ && (errno == EINVAL || errno == EFAULT)) {
      return false;
    } else if (errno != EINTR) {
      throw Error("cannot read ", path_, ": ", std::strerror(errno));
    }
  }
  check_unchanged();
  return true;
}

// Runs after a read: a write sets the file's times before its bytes, so a read that saw new bytes sees new times.
// The mtime can be put back, as `cp -p` does. The ctime cannot, but a rename, an unlink or a chmod moves it too, and
// those leave the weights as they were. So a new ctime alone is settled by the sample.
void File::check_unchanged() const {
  if (size_ == 0) return;
  const struct stat status = this->status();
  if (status.st_size < size_) throw Error("", path_, " ends before byte ", size_, "; was it changed while in use?");
  const int64_t touched = nanoseconds(status.st_ctim);
  if (status.st_size != size_ || nanoseconds(status.st_mtim) != modified_ ||
      (touched != sampled_at_ && sample() != sample_)) {
    throw Error("", path_, " was written to while in use; load again once it is complete");
  }
  sampled_at_ = touched;
}

std::string File::sample() const {
  std::string pieces;
  for (int index = 0; index < kSamples; ++index) {
    char piece[kSampleBytes];
    const int64_t offset = std::max<int64_t>(size_ - kSampleBytes, 0) * index / (kSamples - 1);
    pieces.append(piece, std::max<ssize_t>(pread(buffered_descriptor_, piece, sizeof piece, offset), 0));
  }
  return pieces;
}

}  // namespace jmo
