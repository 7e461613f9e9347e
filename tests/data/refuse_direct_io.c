// Preloaded by test_stores.py. It stands for two file systems, chosen by a file's name: one refuses to open with
// O_DIRECT, and the other opens but then refuses to read.
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <stdarg.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

int refused_opens, refused_reads;
static int unreadable = -1;

int open(const char* path, int flags, ...) {
  va_list rest;
  va_start(rest, flags);
  const int mode = flags & O_CREAT ? va_arg(rest, int) : 0;
  va_end(rest);
  if (flags & O_DIRECT && strstr(path, "refuses-open")) return ++refused_opens, errno = EINVAL, -1;
  if (flags & O_DIRECT && strstr(path, "refuses-read")) {
    return unreadable = syscall(SYS_openat, AT_FDCWD, path, flags & ~O_DIRECT, mode);
  }
  return syscall(SYS_openat, AT_FDCWD, path, flags, mode);
}

ssize_t pread(int descriptor, void* to, size_t bytes, off_t offset) {
  if (descriptor == unreadable) return ++refused_reads, errno = EINVAL, -1;
  return syscall(SYS_pread64, descriptor, to, bytes, offset);
}
