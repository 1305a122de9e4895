// A path among a call's arguments.
#pragma once

#include <fcntl.h>

#include "sandbox/calls/rules.h"

namespace vramgov::sandbox {

inline constexpr int kNoFollow = AT_SYMLINK_NOFOLLOW;

constexpr Word kCurrentFolder = static_cast<Word>(AT_FDCWD);

// The indices of the path and of the descriptor that it is relative to, if the call has one.
struct PathArgument {
  int path;
  int base = -1;
};

constexpr PathArgument kFirst{0};
constexpr PathArgument kAt{1, 0};

// `flags` may hold AT_SYMLINK_NOFOLLOW and AT_EMPTY_PATH.
inline Place find(SandboxState& sandbox, const Syscall& call, PathArgument where, int flags = 0) {
  const int base = where.base < 0 ? AT_FDCWD : call.integer(where.base);
  std::string path = call.path(where.path);
  Resolver& resolver = sandbox.files.resolver();
  if (path.empty() && (flags & AT_EMPTY_PATH) != 0) return resolver.opened(call.thread(), base);
  const Follow follow = (flags & AT_SYMLINK_NOFOLLOW) != 0 ? Follow::before_slash : Follow::always;
  return resolver.resolve(call.thread(), base, std::move(path), follow);
}

// For a call that makes, removes or moves the name itself.
inline Place find_name(SandboxState& sandbox, const Syscall& call, PathArgument where) {
  const int base = where.base < 0 ? AT_FDCWD : call.integer(where.base);
  return sandbox.files.resolver().resolve(call.thread(), base, call.path(where.path),
                                          Follow::never);
}

inline void redirect(Syscall& call, PathArgument where, const std::string& host) {
  call.set(where.path, call.stage_path(host));
}

}  // namespace vramgov::sandbox
