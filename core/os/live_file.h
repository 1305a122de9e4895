// Reading the kernel's text files quickly.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace vramgov {

// A file that stays open between readings, as opening costs more than reading. Not thread-safe.
class LiveFile {
 public:
  explicit LiveFile(std::string path) : path_(std::move(path)) {}
  LiveFile(const LiveFile&) = delete;
  LiveFile& operator=(const LiveFile&) = delete;
  ~LiveFile();

  // The present text, valid until the next call; empty if the file cannot be read.
  std::string_view read();
  const std::string& path() const { return path_; }

 private:
  std::string path_;
  std::string buffer_;
  int descriptor_ = -1;
  int opener_pid_ = 0;
};

// The number that `text` starts with, blanks aside.
std::optional<std::int64_t> leading_number(std::string_view text);

// The number on the line whose first word is `key`.
std::optional<std::int64_t> field(std::string_view text, std::string_view key);

// The non-empty parts of `text`.
std::vector<std::string_view> split_at(std::string_view text, char separator);

}  // namespace vramgov
