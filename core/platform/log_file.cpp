#include "platform/log_file.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>

namespace vramgov {
namespace {

constexpr mode_t kAsUmaskAllows = 0666;

[[noreturn]] void fail(const char* action, const std::filesystem::path& path) {
  const int cause = errno;
  const std::string what = std::string("Cannot ") + action + " " + path.string();
  errno = cause;
  if (cause == ENOSPC || cause == EDQUOT || cause == EFBIG) {
    throw NoSpace(system_failure(what).what());
  }
  throw system_failure(what);
}

// Such a lock belongs to the open file, so a reader in the writer's own process sees it too.
int whole_file(const Descriptor& file, int command, struct flock& lock) {
  lock = {};
  lock.l_type = F_WRLCK;
  lock.l_whence = SEEK_SET;
  return fcntl(file.number(), command, &lock);
}

}  // namespace

LogFile LogFile::create(const std::filesystem::path& path) {
  Descriptor file(::open(path.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, kAsUmaskAllows));
  if (!file) fail("create", path);
  return {std::move(file), path, 0};
}

std::optional<LogFile> LogFile::open(const std::filesystem::path& path) {
  Descriptor file(::open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
  if (!file && errno == ENOENT) return std::nullopt;
  struct stat facts{};
  if (!file || fstat(file.number(), &facts) != 0) fail("read", path);
  return LogFile(std::move(file), path, S_ISREG(facts.st_mode) ? facts.st_size : 0);
}

void LogFile::append(std::string_view text) {
  while (!text.empty()) {
    const ssize_t written = write(file_.number(), text.data(), text.size());
    if (written < 0 && errno == EINTR) continue;
    if (written < 0) fail("write", path_);
    text.remove_prefix(written);
    size_bytes_ += written;
  }
}

void LogFile::sync() {
  if (fdatasync(file_.number()) != 0) fail("write", path_);
}

Bytes LogFile::read(Bytes offset, Bytes most_bytes, std::string& text) const {
  const Bytes wanted_bytes = std::min(most_bytes, size_bytes_ - offset);
  if (wanted_bytes <= 0) return 0;
  const std::size_t before = text.size();
  text.resize(before + wanted_bytes);
  const ssize_t got = pread(file_.number(), &text[before], wanted_bytes, offset);
  if (got < 0) fail("read", path_);
  text.resize(before + got);
  return got;
}

std::optional<Descriptor> try_to_lock(const std::filesystem::path& path) {
  std::error_code failure;
  std::filesystem::create_directories(path.parent_path(), failure);
  errno = failure.value();
  if (failure) fail("create", path.parent_path());
  Descriptor file(::open(path.c_str(), O_RDWR | O_CREAT | O_NOFOLLOW | O_CLOEXEC, kAsUmaskAllows));
  if (!file) fail("create", path);
  struct flock lock{};
  if (whole_file(file, F_OFD_SETLK, lock) != 0 && (errno == EAGAIN || errno == EACCES)) {
    return std::nullopt;
  }
  return file;
}

std::optional<bool> is_locked(const std::filesystem::path& path) {
  const Descriptor file(::open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
  if (!file && errno == ENOENT) return false;
  struct flock lock{};
  if (whole_file(file, F_OFD_GETLK, lock) != 0) return std::nullopt;
  return lock.l_type != F_UNLCK;
}

}  // namespace vramgov
