#include "os/log_file.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>

namespace vramgov {

LogFile LogFile::create(const std::filesystem::path& path) {
  Descriptor file(::open(path.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, kAsUmaskAllows));
  if (!file) throw_file_failure("create", path);
  return {std::move(file), path, 0};
}

std::optional<LogFile> LogFile::open(const std::filesystem::path& path) {
  Descriptor file(::open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
  if (!file && errno == ENOENT) return std::nullopt;
  struct stat facts{};
  if (!file || fstat(file.number(), &facts) != 0) throw_file_failure("read", path);
  return LogFile(std::move(file), path, S_ISREG(facts.st_mode) ? facts.st_size : 0);
}

void LogFile::append(std::string_view text) {
  while (!text.empty()) {
    const ssize_t written = write(file_.number(), text.data(), text.size());
    if (written < 0 && errno == EINTR) continue;
    if (written < 0) throw_file_failure("write", path_);
    text.remove_prefix(written);
    size_bytes_ += written;
  }
}

void LogFile::sync() {
  if (fdatasync(file_.number()) != 0) throw_file_failure("write", path_);
}

Bytes LogFile::read(Bytes offset, Bytes most_bytes, std::string& text) const {
  const Bytes wanted_bytes = std::min(most_bytes, size_bytes_ - offset);
  if (wanted_bytes <= 0) return 0;
  const std::size_t before = text.size();
  text.resize(before + wanted_bytes);
  const ssize_t got = pread(file_.number(), &text[before], wanted_bytes, offset);
  if (got < 0) throw_file_failure("read", path_);
  text.resize(before + got);
  return got;
}

}  // namespace vramgov
