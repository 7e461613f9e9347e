#include "base/file.h"

#include <fcntl.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>

#include "base/arithmetic.h"
#include "base/error.h"

namespace jmo {

File::File(std::string path) : path_(std::move(path)) {
  buffered_descriptor_ = open(path_.c_str(), O_RDONLY | O_CLOEXEC);
  if (buffered_descriptor_ < 0) throw Error("cannot open ", path_, ": ", std::strerror(errno));
#ifdef O_DIRECT
  direct_descriptor_ = open(path_.c_str(), O_RDONLY | O_CLOEXEC | O_DIRECT);
#endif
  direct_ = direct_descriptor_ >= 0;
}

File::~File() {
  close(buffered_descriptor_);
  if (direct_descriptor_ >= 0) close(direct_descriptor_);
}

void File::read(char* to, int64_t offset, size_t bytes) const {
  read_at_least(buffered_descriptor_, to, offset, bytes, bytes);
}

char* File::read_direct(char* buffer, int64_t offset, size_t bytes) {
  if (direct_) {
    const size_t lead = offset % kAlignment;
    if (read_at_least(direct_descriptor_, buffer, offset - lead, round_up(lead + bytes, kAlignment), lead + bytes)) {
      return buffer + lead;
    }
    direct_ = false;
  }
  read(buffer, offset, bytes);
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
  return true;
}

}  // namespace jmo
