// Calls that may change a file.
#include <sys/ioctl.h>
#include <sys/syscall.h>

#include "sandbox/calls/paths.h"
#include "sandbox/files/processes.h"

namespace vramgov::sandbox {
namespace {

void open_file(SandboxState& sandbox, Syscall& call, PathArgument where, int flags, Word mode) {
  const int base = where.base < 0 ? AT_FDCWD : call.integer(where.base);
  const std::string path = call.path(where.path);
  const Follow follow = Overlay::follow_for_open(path, flags);
  const Place place = sandbox.files.resolver().resolve(call.thread(), base, path, follow);
  if ((flags & O_PATH) == 0 && leads_outside(place)) {
    sandbox.block(place.path.empty() ? place.host : place.path, EACCES);
  }
  const int asked = flags;
  const std::string host = sandbox.files.to_open(place, flags);
  if (!place.detour && host == place.host && flags == asked) return;
  call.become(SYS_openat, {kCurrentFolder, call.stage_path(host), static_cast<Word>(flags), mode});
}

void create(SandboxState& sandbox, Syscall& call, PathArgument where) {
  redirect(call, where, sandbox.files.to_create(find_name(sandbox, call, where)));
}

void make_node(SandboxState& sandbox, Syscall& call, PathArgument where) {
  const mode_t mode = call.integer(where.path + 1);
  if (S_ISCHR(mode) || S_ISBLK(mode)) throw Failure(EPERM);
  create(sandbox, call, where);
}

void make_link(SandboxState& sandbox, Syscall& call, PathArgument from, PathArgument to,
               int flags) {
  const int follow = (flags & AT_SYMLINK_FOLLOW) != 0 ? 0 : kNoFollow;
  const Place source = find(sandbox, call, from, follow | (flags & AT_EMPTY_PATH));
  const Place target = find_name(sandbox, call, to);
  const Word existing = call.stage_path(sandbox.files.to_link(source, target));
  const Word added = call.stage_path(sandbox.files.to_create(target));
  // A file without a name is reached through its link in /proc.
  const Word through = source.path.empty() ? AT_SYMLINK_FOLLOW : 0;
  call.become(SYS_linkat, {kCurrentFolder, existing, kCurrentFolder, added, through});
}

void remove_name(SandboxState& sandbox, Syscall& call, PathArgument where, int flags) {
  if ((flags & ~AT_REMOVEDIR) != 0) throw Failure(EINVAL);
  sandbox.files.remove(find_name(sandbox, call, where), flags != 0);
  call.answer(0);
}

void move_name(SandboxState& sandbox, Syscall& call, PathArgument from, PathArgument to,
               unsigned flags) {
  const Place source = find_name(sandbox, call, from);
  sandbox.files.rename(source, find_name(sandbox, call, to), flags);
  call.answer(0);
}

void resize(SandboxState& sandbox, Syscall& call) {
  const auto length = static_cast<Bytes>(call.word(1));
  redirect(call, kFirst, sandbox.files.to_write(find(sandbox, call, kFirst), length));
}

void restamp(SandboxState& sandbox, Syscall& call, PathArgument where, bool owner_only,
             int flags = 0) {
  const Place place = find(sandbox, call, where, flags);
  // Reached through a descriptor. By its path, the kernel would follow it out of the copy.
  if (place.is(S_IFLNK) && (flags & kNoFollow) == 0) throw Failure(EOPNOTSUPP);
  const auto host = sandbox.files.to_restamp(place, owner_only);
  host ? redirect(call, where, *host) : call.answer(0);
}

Area area_of_descriptor(SandboxState& sandbox, const Syscall& call) {
  const std::string link = descriptor_link(call.thread(), call.integer(0));
  if (!status_of(link)) throw Failure(EBADF);
  const std::string host = link_text(link);
  if (host.starts_with("/memfd:")) return Area::copy;
  return host.starts_with('/') ? sandbox.files.resolver().area_of(host) : Area::stream;
}

// A descriptor that was opened for reading is enough to change a real file's attributes. Returns
// the path on which to make the change instead, if the call is not settled.
std::optional<Word> restamp_opened(SandboxState& sandbox, Syscall& call, bool owner_only) {
  const Area area = area_of_descriptor(sandbox, call);
  if (area != Area::real && area != Area::sealed) return std::nullopt;
  const Place place = sandbox.files.resolver().opened(call.thread(), call.integer(0));
  if (place.is(S_IFLNK)) throw Failure(EBADF);
  if (const auto host = sandbox.files.to_restamp(place, owner_only)) return call.stage_path(*host);
  call.answer(0);
  return std::nullopt;
}

void set_mode(SandboxState& sandbox, Syscall& call) {
  if (const auto path = restamp_opened(sandbox, call, true)) {
    call.become(SYS_fchmodat, {kCurrentFolder, *path, call.word(1)});
  }
}

void set_owner(SandboxState& sandbox, Syscall& call) {
  if (const auto path = restamp_opened(sandbox, call, true)) {
    call.become(SYS_fchownat, {kCurrentFolder, *path, call.word(1), call.word(2), kNoFollow});
  }
}

void set_attribute(SandboxState& sandbox, Syscall& call, long by_path) {
  if (const auto path = restamp_opened(sandbox, call, false)) call.become(by_path, {*path});
}

void set_times(SandboxState& sandbox, Syscall& call, int flags) {
  const bool owner_only = call.word(2) != 0;
  if (call.word(1) != 0) return restamp(sandbox, call, kAt, owner_only, flags);
  if (const auto path = restamp_opened(sandbox, call, owner_only)) call.set(1, *path);
}

// File systems take flags, snapshots and more this way, on descriptors opened for reading. The copy
// takes none either: a file that root had made immutable could not be removed with it.
void control(SandboxState& sandbox, Syscall& call) {
  if (_IOC_DIR(call.word(1)) == _IOC_READ) return;
  if (area_of_descriptor(sandbox, call) != Area::stream) throw Failure(ENOTTY);
}

// This takes space faster than the watchdog looks.
void allocate(SandboxState& sandbox, Syscall& call) {
  const bool only_takes = (call.integer(1) & ~FALLOC_FL_KEEP_SIZE) == 0;
  if (only_takes && area_of_descriptor(sandbox, call) == Area::copy) {
    sandbox.scratch.require_room(static_cast<Bytes>(call.word(3)));
  }
}

constexpr Exemption kTerminalRequests{1, 0xff00, 'T' << 8};

}  // namespace

std::vector<Rule> writing_rules() {
  return {
      {SYS_openat,
       [](SandboxState& w, Syscall& c) { open_file(w, c, kAt, c.integer(2), c.word(3)); }},
      {SYS_mkdirat, [](SandboxState& w, Syscall& c) { create(w, c, kAt); }},
      {SYS_mknodat, [](SandboxState& w, Syscall& c) { make_node(w, c, kAt); }},
      {SYS_symlinkat, [](SandboxState& w, Syscall& c) { create(w, c, {2, 1}); }},
      {SYS_linkat, [](SandboxState& w, Syscall& c) { make_link(w, c, kAt, {3, 2}, c.integer(4)); }},
      {SYS_unlinkat, [](SandboxState& w, Syscall& c) { remove_name(w, c, kAt, c.integer(2)); }},
      {SYS_renameat, [](SandboxState& w, Syscall& c) { move_name(w, c, kAt, {3, 2}, 0); }},
      {SYS_renameat2,
       [](SandboxState& w, Syscall& c) { move_name(w, c, kAt, {3, 2}, c.integer(4)); }},
      {SYS_truncate, resize},
      {SYS_fallocate, allocate},
      {SYS_fchmod, set_mode},
      {SYS_fchmodat, [](SandboxState& w, Syscall& c) { restamp(w, c, kAt, true); }},
      {SYS_fchown, set_owner},
      {SYS_fchownat, [](SandboxState& w, Syscall& c) { restamp(w, c, kAt, true, c.integer(4)); }},
      {SYS_utimensat, [](SandboxState& w, Syscall& c) { set_times(w, c, c.integer(3)); }},
      {SYS_setxattr, [](SandboxState& w, Syscall& c) { restamp(w, c, kFirst, false); }},
      {SYS_removexattr, [](SandboxState& w, Syscall& c) { restamp(w, c, kFirst, false); }},
      {SYS_lsetxattr, [](SandboxState& w, Syscall& c) { restamp(w, c, kFirst, false, kNoFollow); }},
      {SYS_lremovexattr,
       [](SandboxState& w, Syscall& c) { restamp(w, c, kFirst, false, kNoFollow); }},
      {SYS_fsetxattr, [](SandboxState& w, Syscall& c) { set_attribute(w, c, SYS_lsetxattr); }},
      {SYS_fremovexattr,
       [](SandboxState& w, Syscall& c) { set_attribute(w, c, SYS_lremovexattr); }},
      {SYS_ioctl, control, kTerminalRequests},
#ifdef __x86_64__
      {SYS_open,
       [](SandboxState& w, Syscall& c) { open_file(w, c, kFirst, c.integer(1), c.word(2)); }},
      {SYS_creat,
       [](SandboxState& w, Syscall& c) {
         open_file(w, c, kFirst, O_CREAT | O_WRONLY | O_TRUNC, c.word(1));
       }},
      {SYS_mkdir, [](SandboxState& w, Syscall& c) { create(w, c, kFirst); }},
      {SYS_mknod, [](SandboxState& w, Syscall& c) { make_node(w, c, kFirst); }},
      {SYS_symlink, [](SandboxState& w, Syscall& c) { create(w, c, {1}); }},
      {SYS_link, [](SandboxState& w, Syscall& c) { make_link(w, c, kFirst, {1}, 0); }},
      {SYS_unlink, [](SandboxState& w, Syscall& c) { remove_name(w, c, kFirst, 0); }},
      {SYS_rmdir, [](SandboxState& w, Syscall& c) { remove_name(w, c, kFirst, AT_REMOVEDIR); }},
      {SYS_rename, [](SandboxState& w, Syscall& c) { move_name(w, c, kFirst, {1}, 0); }},
      {SYS_chmod, [](SandboxState& w, Syscall& c) { restamp(w, c, kFirst, true); }},
      {SYS_chown, [](SandboxState& w, Syscall& c) { restamp(w, c, kFirst, true); }},
      {SYS_lchown, [](SandboxState& w, Syscall& c) { restamp(w, c, kFirst, true, kNoFollow); }},
      {SYS_utime, [](SandboxState& w, Syscall& c) { restamp(w, c, kFirst, c.word(1) != 0); }},
      {SYS_utimes, [](SandboxState& w, Syscall& c) { restamp(w, c, kFirst, c.word(1) != 0); }},
      {SYS_futimesat, [](SandboxState& w, Syscall& c) { set_times(w, c, 0); }},
#endif
  };
}

}  // namespace vramgov::sandbox
