// The temporary folder that takes the program's changes, and the limit on its size.
#pragma once

#include <atomic>
#include <string>

#include "base/units.h"

namespace vramgov::sandbox {

// Any thread may call the methods.
class Scratch {
 public:
  // It may hold `limit` bytes, and never more than half of what is free in `parent` now.
  Scratch(const std::string& parent, Bytes limit);
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;
  ~Scratch();

  const std::string& path() const { return path_; }

  // Throws Error unless `more` bytes fit beside those last measured.
  void require_room(Bytes more) const;

  // Visits every file.
  void measure();

  // Makes long copies give up.
  void abandon() { abandoned_ = true; }
  bool abandoned() const { return abandoned_; }

 private:
  std::string path_;
  Bytes limit_ = 0;
  Bytes kept_free_ = 0;
  std::atomic<Bytes> used_ = 0;
  std::atomic<bool> abandoned_ = false;
};

}  // namespace vramgov::sandbox
