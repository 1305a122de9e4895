#include "sandbox/files/scratch.h"

#include <fcntl.h>
#include <sys/statvfs.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <filesystem>

#include "base/error.h"
#include "sandbox/files/system.h"

namespace vramgov::sandbox {
namespace {

constexpr Bytes kBlockBytes = 512;

Bytes free_bytes(const std::string& path) {
  struct statvfs disk{};
  return statvfs(path.c_str(), &disk) == 0 ? static_cast<Bytes>(disk.f_bavail * disk.f_frsize) : 0;
}

// By descriptor, since renames can nest folders deeper than a path may be long.
template <class Visit>
void for_each_entry(int base, const std::string& name, const Visit& visit) {
  try {
    const Descriptor folder(
        openat(base, name.c_str(), O_PATH | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC));
    for (const Entry& entry : entries_of(folder.get(), ".")) visit(folder.get(), entry.name);
  } catch (const Failure&) {
    return;  // the program has removed or locked it meanwhile
  }
}

Bytes bytes_in(int base, const std::string& name) {
  struct stat status{};
  if (fstatat(base, name.c_str(), &status, AT_SYMLINK_NOFOLLOW) != 0) return 0;
  Bytes bytes = status.st_blocks * kBlockBytes;
  if (!S_ISDIR(status.st_mode)) return bytes / std::max<Bytes>(status.st_nlink, 1);
  for_each_entry(base, name,
                 [&](int folder, const std::string& entry) { bytes += bytes_in(folder, entry); });
  return bytes;
}

void remove_all(int base, const std::string& name) {
  if (unlinkat(base, name.c_str(), 0) == 0 || errno != EISDIR) return;
  fchmodat(base, name.c_str(), S_IRWXU, 0);
  for_each_entry(base, name, remove_all);
  unlinkat(base, name.c_str(), AT_REMOVEDIR);
}

}  // namespace

Scratch::Scratch(const std::string& parent, Bytes limit) {
  std::string made = joined(parent, "vramgov-sandbox-XXXXXX");
  if (mkdtemp(made.data()) == nullptr) {
    throw Error("no folder for its copy can be made in " + parent + " (" + std::strerror(errno) +
                "). Set TMPDIR to a writable folder.");
  }
  path_ = std::filesystem::canonical(made);
  kept_free_ = free_bytes(path_) / 2;
  limit_ = std::min(limit, kept_free_);
}

Scratch::~Scratch() { remove_all(AT_FDCWD, path_); }

void Scratch::require_room(Bytes more) const {
  // Only the second test sees files that are deleted but still open.
  if (more <= limit_ - used_ && more <= free_bytes(path_) - kept_free_) return;
  throw Error("the copy of its changed files would take more than " + format_size(limit_) +
              ", or half of the space that was free in " + parent_of(path_) +
              ". Set TMPDIR to a larger disk, or have it write less.");
}

void Scratch::measure() { used_ = bytes_in(AT_FDCWD, path_); }

}  // namespace vramgov::sandbox
