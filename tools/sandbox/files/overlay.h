// The file system as the program sees it: the real one, with its changes laid over it.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "sandbox/files/resolver.h"

namespace vramgov::sandbox {

// A method that returns a path has prepared it: the program's call is safe there, and the kernel
// decides the rest. All throw Failure where the call would fail on the real tree. Not thread-safe.
class Overlay {
 public:
  Overlay(const Scratch& scratch, std::vector<std::string> shared)
      : scratch_(scratch), tree_(scratch), resolver_(tree_, std::move(shared)) {}

  const Tree& tree() const { return tree_; }
  Resolver& resolver() { return resolver_; }

  static Follow follow_for_open(std::string_view path, int flags);
  // Takes O_CREAT out of `flags` if the path is a real one.
  std::string to_open(const Place& place, int& flags);
  std::string to_create(const Place& place);
  // The first `kept` bytes are there.
  std::string to_write(const Place& place, Bytes kept);
  std::string to_link(const Place& from, const Place& to);
  std::string to_run(const Place& place);
  // For a change of mode, owner, times or extended attributes. Nothing if it is to be skipped.
  std::optional<std::string> to_restamp(const Place& place, bool owner_only);
  // For reading rights and extended attributes.
  std::string to_examine(const Place& place) const;

  // What stat is to say, if the kernel would say otherwise of `place.host`.
  std::optional<struct stat> status(const Place& place) const;

  // These are done here and now, so that the tree is never behind the scratch folder.
  void remove(const Place& place, bool folder);
  void rename(const Place& from, const Place& to, unsigned flags);

 private:
  void require_access(const Place& place, int rights) const;
  // Returns whether the name is really to be made or removed.
  bool require_changeable(const Place& place) const;
  std::string copy_up(const Place& place, Bytes kept);
  void show_if_occupied(const Place& place);

  const Scratch& scratch_;
  Tree tree_;
  Resolver resolver_;
};

// Whether using it would reach something other than a file: a GPU, a disk, another program.
bool leads_outside(const Place& place);

}  // namespace vramgov::sandbox
