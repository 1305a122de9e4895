#include "os/descriptor.h"

#include <unistd.h>

#include <cerrno>
#include <cstring>

namespace vramgov {

Descriptor::~Descriptor() {
  if (number_ >= 0) close(number_);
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
