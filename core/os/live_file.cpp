#include "os/live_file.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <charconv>

namespace vramgov {

LiveFile::~LiveFile() {
  if (descriptor_ >= 0) close(descriptor_);
}

std::string_view LiveFile::read() {
  // After a fork, an inherited /proc/self file still describes the parent.
  if (const int pid = getpid(); pid != opener_pid_) {
    if (descriptor_ >= 0) close(descriptor_);
    descriptor_ = open(path_.c_str(), O_RDONLY | O_CLOEXEC);
    opener_pid_ = pid;
  }
  if (descriptor_ < 0) return {};
  std::size_t length = 0;
  while (true) {
    if (length == buffer_.size()) buffer_.resize(std::max<std::size_t>(4096, 2 * length));
    const ssize_t got = pread(descriptor_, &buffer_[length], buffer_.size() - length, length);
    if (got < 0) return {};
    if (got == 0) return {buffer_.data(), length};
    length += got;
  }
}

std::optional<std::int64_t> leading_number(std::string_view text) {
  text.remove_prefix(std::min(text.find_first_not_of(" \t"), text.size()));
  std::int64_t number = 0;
  if (std::from_chars(text.begin(), text.end(), number).ec != std::errc{}) return std::nullopt;
  return number;
}

std::optional<std::int64_t> field(std::string_view text, std::string_view key) {
  for (auto at = text.find(key); at != std::string_view::npos; at = text.find(key, at + 1)) {
    const std::string_view rest = text.substr(at + key.size());
    if ((at == 0 || text[at - 1] == '\n') && (rest.starts_with(' ') || rest.starts_with('\t'))) {
      return leading_number(rest);
    }
  }
  return std::nullopt;
}

std::vector<std::string_view> split_at(std::string_view text, char separator) {
  std::vector<std::string_view> parts;
  while (!text.empty()) {
    const std::size_t length = std::min(text.find(separator), text.size());
    if (length > 0) parts.push_back(text.substr(0, length));
    text.remove_prefix(std::min(length + 1, text.size()));
  }
  return parts;
}

}  // namespace vramgov
