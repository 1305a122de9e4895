#pragma once

#include <filesystem>

#include "platform/descriptor.h"

namespace vramgov {

// Exclusive, also within a process. It ends with its process however that ends, and a forked child,
// such as a loader's worker, does not keep it. A file system without locks grants it to everyone.
class FileLock {
 public:
  // Makes the file if need be. Throws Error if it cannot be opened for writing.
  explicit FileLock(const std::filesystem::path& path);
  FileLock(const FileLock&) = delete;
  FileLock& operator=(const FileLock&) = delete;
  ~FileLock();

  void release();
  bool is_held() const { return is_held_; }

 private:
  static void drop_all();

  Descriptor file_;
  bool is_held_ = false;
};

}  // namespace vramgov
