// Making, removing and moving names. Stubs have the real types, so the kernel finds most errors.
#include <fcntl.h>
#include <sys/syscall.h>

#include <cstdio>

#include "sandbox/files/copying.h"
#include "sandbox/files/overlay.h"

namespace vramgov::sandbox {
namespace {

void rename_entry(const std::string& from, const std::string& to, unsigned flags) {
  checked(flags == 0 ? std::rename(from.c_str(), to.c_str())
                     : syscall(SYS_renameat2, AT_FDCWD, from.c_str(), AT_FDCWD, to.c_str(), flags));
}

}  // namespace

bool Overlay::require_changeable(const Place& place) const {
  if (place.area == Area::sealed || place.area == Area::stream) throw Failure(EACCES);
  const Place folder = resolver_.parent(place);
  if (folder.area == Area::shared) return true;
  // A shared folder is like a mount point.
  if (place.area == Area::shared) throw Failure(EBUSY);
  if (folder.area == Area::copy) return false;
  require_access(folder, W_OK | X_OK);
  const bool guarded = (folder.status.st_mode & S_ISVTX) != 0 && !is_mine(folder.status);
  if (guarded && place.exists() && !is_mine(place.status)) throw Failure(EPERM);
  return false;
}

std::string Overlay::to_create(const Place& place) {
  if (place.exists()) throw Failure(EEXIST);
  if (place.path.empty()) throw Failure(ENOENT);
  if (require_changeable(place)) return place.ending(place.host);
  tree_.adopt(place.path);
  return place.ending(tree_.copy_of(place.path));
}

// One stub is enough to keep the kernel from taking the folder for empty.
void Overlay::show_if_occupied(const Place& place) {
  if (place.area != Area::real || !place.is(S_IFDIR)) return;
  const std::vector<Entry> entries = tree_.entries(tree_.locate(place.path));
  if (!entries.empty()) tree_.adopt(joined(place.path, entries.front().name));
}

void Overlay::remove(const Place& place, bool folder) {
  if (place.dots != 0 && !folder) throw Failure(EISDIR);
  if (place.dots != 0) throw Failure(place.dots == 1 ? EINVAL : ENOTEMPTY);
  if (!place.exists()) throw Failure(ENOENT);
  const int flags = folder ? AT_REMOVEDIR : 0;
  if (require_changeable(place)) {
    checked(unlinkat(AT_FDCWD, place.ending(place.host).c_str(), flags));
    return;
  }
  Node& node = tree_.adopt(place.path);
  if (folder) show_if_occupied(place);
  checked(unlinkat(AT_FDCWD, place.ending(tree_.copy_of(place.path)).c_str(), flags));
  tree_.remove(node);
}

void Overlay::rename(const Place& from, const Place& to, unsigned flags) {
  if ((flags & ~(RENAME_NOREPLACE | RENAME_EXCHANGE)) != 0) throw Failure(EINVAL);
  if (from.dots != 0) throw Failure(EBUSY);
  if (to.dots != 0) throw Failure((flags & RENAME_NOREPLACE) != 0 ? EEXIST : EBUSY);
  if (!from.exists()) throw Failure(ENOENT);
  const bool shared = require_changeable(from);
  if (shared != require_changeable(to)) throw Failure(EXDEV);
  if (shared) {
    rename_entry(from.ending(from.host), to.ending(to.host), flags);
    return;
  }
  Node& source = tree_.adopt(from.path);
  Node& target = tree_.adopt(to.path);
  if (flags == 0) show_if_occupied(to);
  rename_entry(from.ending(tree_.copy_of(from.path)), to.ending(tree_.copy_of(to.path)), flags);
  if (&source == &target) return;
  tree_.exchange(source, target);
  if ((flags & RENAME_EXCHANGE) == 0) tree_.remove(target);
}

}  // namespace vramgov::sandbox
