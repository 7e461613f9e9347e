// A checkpoint file, open for reading from any thread.
#pragma once

#include <sys/stat.h>

#include <atomic>
#include <cstdint>
#include <string>

namespace jmo {

class File {
 public:
  static constexpr size_t kAlignment = 4096;  // of direct reads

  // Reads throw once the file has been written to. A file that is empty when opened is exempt: it is the store's own
  // spill file, which is filled afterwards. If `cached` is false, large reads bypass the page cache.
  explicit File(std::string path, bool cached = true);
  ~File();
  File(const File&) = delete;
  File& operator=(const File&) = delete;

  int64_t size() const;
  void read(char* to, int64_t offset, size_t bytes) const;
  // Asks the system to read these bytes, and no others, into the page cache. It does not wait.
  void expect(int64_t offset, size_t bytes) const;
  // Reads past the page cache where the file system allows. `buffer` is aligned and has 2 * kAlignment bytes to spare.
  // Returns where in it the wanted bytes start.
  char* read_direct(char* buffer, int64_t offset, size_t bytes) const;

 private:
  // Reads at least `needed` of `bytes`. Returns false if the descriptor refuses the alignment.
  bool read_at_least(int descriptor, char* to, int64_t offset, size_t bytes, size_t needed) const;
  struct stat status() const;
  void check_unchanged() const;
  // A few short pieces from all over the file, by which check_unchanged notices new contents.
  std::string sample() const;

  const std::string path_;
  const bool cached_;
  int buffered_descriptor_ = -1, direct_descriptor_ = -1;
  mutable std::atomic<bool> direct_ = false;

  // The file as it was opened. The times are in nanoseconds.
  int64_t size_ = 0, modified_ = 0;
  std::string sample_;
  mutable std::atomic<int64_t> sampled_at_ = 0;  // the ctime at which the file last matched `sample_`
};

}  // namespace jmo
