// Follows a path as the kernel would, but through the tree that the program sees.
#pragma once

#include <string>
#include <unordered_set>
#include <vector>

#include "sandbox/files/tree.h"

namespace vramgov::sandbox {

enum class Area {
  real,    // must not change
  copy,    // in the scratch folder
  shared,  // is really changed
  sealed,  // can only be read: /proc, /sys, and real files that have lost their name
  stream,  // takes bytes, but no other change: the program's output, pipes and own /proc entries
};

// What becomes of a link at the end of a path.
enum class Follow {
  always,
  before_slash,  // as by lstat
  never,         // as by calls that make or remove the name itself
};

struct Place : Spot {
  Area area = Area::real;
  struct stat status{};  // of `host`; zeros if nothing is there
  bool detour = false;   // the kernel would take the program's path to somewhere else
  bool slash = false;    // the path ended in one
  int dots = 0;          // it ended in "." (1, as does "/") or ".." (2)

  bool exists() const { return status.st_mode != 0; }
  bool is(mode_t type) const { return (status.st_mode & S_IFMT) == type; }
  std::string ending(const std::string& target) const { return slash ? target + '/' : target; }
};

class Resolver {
 public:
  Resolver(const Tree& tree, std::vector<std::string> shared)
      : tree_(tree), shared_(std::move(shared)) {}

  // A relative `path` starts at the thread's descriptor `base`. Only the last name may be missing.
  Place resolve(pid_t thread, int base, std::string path, Follow follow);

  // What one of the thread's descriptors stands for.
  Place opened(pid_t thread, int descriptor) const;

  Place parent(const Place& place) const;
  Area area_of(const std::string& host) const;

 private:
  void move_to(Place& place, const std::string& path) const;
  void inspect(Place& place) const;
  void enter(Place& place);
  void jump(Place& place, const std::string& link) const;

  const Tree& tree_;
  std::vector<std::string> shared_;
  // Spares a system call for each folder on the way. The program cannot change real ones.
  std::unordered_set<std::string> real_folders_;
};

}  // namespace vramgov::sandbox
