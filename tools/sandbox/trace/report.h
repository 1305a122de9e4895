// What the supervisor tells vramgov/_sandbox.py: pairs of a key and a value, each ending in NUL.
#pragma once

#include <unistd.h>

#include <string>
#include <string_view>

namespace vramgov::sandbox {

inline void report(std::string_view key, std::string_view value, int descriptor = STDOUT_FILENO) {
  const std::string record = std::string(key) + '\0' + std::string(value) + '\0';
  for (std::string_view rest = record; !rest.empty();) {
    const ssize_t written = write(descriptor, rest.data(), rest.size());
    if (written <= 0) return;
    rest.remove_prefix(written);
  }
}

}  // namespace vramgov::sandbox
