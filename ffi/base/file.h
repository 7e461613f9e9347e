// A checkpoint file, open for reading from any thread.
#pragma once

#include <atomic>
#include <cstdint>
#include <string>

namespace jmo {

class File {
 public:
  static constexpr size_t kAlignment = 4096;  // of direct reads

  explicit File(std::string path);
  ~File();
  File(const File&) = delete;
  File& operator=(const File&) = delete;

  void read(char* to, int64_t offset, size_t bytes) const;
  // Reads past the page cache where the file system allows. `buffer` is aligned and has 2 * kAlignment bytes to spare.
  // Returns where in it the wanted bytes start.
  char* read_direct(char* buffer, int64_t offset, size_t bytes);

 private:
  // Reads at least `needed` of `bytes`. Returns false if the descriptor refuses the alignment.
  bool read_at_least(int descriptor, char* to, int64_t offset, size_t bytes, size_t needed) const;

  const std::string path_;
  int buffered_descriptor_ = -1, direct_descriptor_ = -1;
  std::atomic<bool> direct_ = false;
};

}  // namespace jmo
