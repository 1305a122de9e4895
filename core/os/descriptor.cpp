#include "os/descriptor.h"

#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>

namespace vramgov {

Descriptor::~Descriptor() {
  if (number_ >= 0) close(number_);
}

bool Descriptor::is_at(const std::filesystem::path& path) const {
  struct stat own{};
  struct stat named{};
  if (fstat(number_, &own) != 0 || stat(path.c_str(), &named) != 0) {
    return errno != ENOENT && errno != ENOTDIR && errno != ESTALE;
  }
  return own.st_dev == named.st_dev && own.st_ino == named.st_ino;
}

Error system_failure(const std::string& what) {
  return Error{what + ": " + std::strerror(errno) + "."};
}

void throw_file_failure(const char* action, const std::filesystem::path& path) {
  const int cause = errno;
  const std::string what = std::string("Cannot ") + action + " " + path.string();
  errno = cause;
  if (cause == ENOSPC || cause == EDQUOT || cause == EFBIG) {
    throw NoSpace(system_failure(what).what());
  }
  throw system_failure(what);
}

}  // namespace vramgov
