// Contents and attributes. Names are in overlay_names.cpp.
#include "sandbox/files/overlay.h"

#include <fcntl.h>
#include <sys/sysmacros.h>

#include <limits>

#include "sandbox/files/copying.h"

namespace vramgov::sandbox {
namespace {

constexpr Bytes kWhole = std::numeric_limits<Bytes>::max();
// Up to here a change of attributes copies the bytes too, so that fstat agrees with stat.
constexpr Bytes kSmallFile = 16 * kMiB;

bool has(int flags, int wanted) { return (flags & wanted) == wanted; }

// The numbers are fixed by the kernel's list of devices.
bool is_harmless(dev_t device) {
  const unsigned kind = major(device);
  const unsigned unit = minor(device);
  const bool endless = kind == 1 && (unit == 3 || unit == 5 || (unit >= 7 && unit <= 9));
  const bool terminal = (kind == 5 && (unit == 0 || unit == 2)) || (kind >= 136 && kind <= 143);
  return endless || terminal;
}

bool is_restamped(const Place& place) {
  return place.node != nullptr && place.node->borrowed && place.node->restamped;
}

}  // namespace

bool leads_outside(const Place& place) {
  if (place.is(S_IFCHR)) return !is_harmless(place.status.st_rdev);
  if (place.is(S_IFIFO)) return place.area == Area::real || place.area == Area::sealed;
  return place.is(S_IFBLK);
}

void Overlay::require_access(const Place& place, int rights) const {
  const std::string& holder = is_mine(place.status) ? to_examine(place) : place.host;
  checked(faccessat(AT_FDCWD, holder.c_str(), rights, 0));
}

std::string Overlay::copy_up(const Place& place, Bytes kept) {
  Node& node = tree_.adopt(place.path);
  std::string copy = tree_.copy_of(place.path);
  if (place.is(S_IFREG)) fill_stub(node.origin, copy, kept, scratch_);
  node.borrowed = false;
  return copy;
}

Follow Overlay::follow_for_open(std::string_view path, int flags) {
  const bool creates = has(flags, O_CREAT) && !has(flags, O_PATH);
  if (creates && (has(flags, O_EXCL) || path.ends_with('/'))) return Follow::never;
  return has(flags, O_NOFOLLOW) ? Follow::before_slash : Follow::always;
}

std::string Overlay::to_open(const Place& place, int& flags) {
  if (has(flags, O_PATH)) return place.host;
  if (has(flags, O_CREAT) && place.slash && place.dots == 0) throw Failure(EISDIR);
  if (has(flags, O_CREAT) && (!place.exists() || has(flags, O_EXCL))) return to_create(place);
  if (!place.exists()) throw Failure(ENOENT);
  if (has(flags, O_DIRECTORY) && !place.is(S_IFDIR)) throw Failure(ENOTDIR);
  if (place.is(S_IFLNK)) throw Failure(ELOOP);
  if (leads_outside(place)) throw Failure(EACCES);
  if (place.area == Area::copy || place.area == Area::shared) return place.host;
  if (has(flags, O_TMPFILE)) {
    if (place.area != Area::real) throw Failure(EACCES);
    require_access(place, W_OK | X_OK);
    tree_.adopt(place.path);
    return tree_.copy_of(place.path);
  }
  if (has(flags, O_CREAT) && place.is(S_IFDIR)) throw Failure(EISDIR);
  // Else a file that someone deletes just now would really be made again.
  flags &= ~O_CREAT;
  const bool writes = (flags & O_ACCMODE) != O_RDONLY || has(flags, O_TRUNC);
  if (writes && place.is(S_IFREG)) return to_write(place, has(flags, O_TRUNC) ? 0 : kWhole);
  if (!writes && is_restamped(place)) require_access(place, R_OK);
  return place.host;
}

std::string Overlay::to_write(const Place& place, Bytes kept) {
  if (!place.exists()) throw Failure(ENOENT);
  if (!place.is(S_IFREG)) throw Failure(place.is(S_IFDIR) ? EISDIR : EINVAL);
  if (kept < 0) throw Failure(EINVAL);
  if (place.area == Area::sealed) throw Failure(EACCES);
  if (place.area != Area::real) return place.host;
  require_access(place, W_OK);
  return copy_up(place, kept);
}

std::string Overlay::to_link(const Place& from, const Place& to) {
  if (!from.exists()) throw Failure(ENOENT);
  if (to.exists()) throw Failure(EEXIST);
  if (from.area == Area::sealed || from.area == Area::stream ||
      (from.area == Area::shared) != (to.area == Area::shared)) {
    throw Failure(EXDEV);
  }
  if (from.area != Area::real) return from.host;
  const bool allowed = is_mine(from.status) || access(from.host.c_str(), R_OK | W_OK) == 0;
  if (!allowed || !(from.is(S_IFREG) || from.is(S_IFLNK))) throw Failure(EPERM);
  return copy_up(from, kWhole);
}

std::string Overlay::to_run(const Place& place) {
  return is_restamped(place) && place.is(S_IFREG) ? copy_up(place, kWhole) : place.host;
}

std::optional<std::string> Overlay::to_restamp(const Place& place, bool owner_only) {
  if (!place.exists()) throw Failure(ENOENT);
  if (place.area == Area::sealed || place.area == Area::stream) return std::nullopt;
  if (place.area != Area::real) return place.host;
  if (!is_mine(place.status)) {
    if (owner_only) throw Failure(EPERM);
    require_access(place, W_OK);
  }
  const bool small = place.is(S_IFREG) && place.status.st_size <= kSmallFile;
  if (small && access(place.host.c_str(), R_OK) == 0) return copy_up(place, kWhole);
  tree_.adopt(place.path).restamped = true;
  return tree_.copy_of(place.path);
}

std::string Overlay::to_examine(const Place& place) const {
  return is_restamped(place) ? tree_.copy_of(place.path) : place.host;
}

std::optional<struct stat> Overlay::status(const Place& place) const {
  if (place.node == nullptr || !place.node->borrowed || !place.exists()) return std::nullopt;
  if (!place.node->restamped && !place.is(S_IFDIR)) return std::nullopt;
  struct stat stub{};
  checked(lstat(tree_.copy_of(place.path).c_str(), &stub));
  // The identity stays the real one: programs that walk a tree compare it with their descriptors'.
  struct stat status = place.status;
  status.st_atim = stub.st_atim;
  status.st_mtim = stub.st_mtim;
  if (place.node->restamped && is_mine(status)) {
    status.st_mode = (status.st_mode & S_IFMT) | (stub.st_mode & ALLPERMS);
    status.st_uid = stub.st_uid;
    status.st_gid = stub.st_gid;
  }
  return status;
}

}  // namespace vramgov::sandbox
