// Running a command as if it were this process.
#pragma once

#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "os/descriptor.h"

namespace vramgov {

struct Ending {
  int status = 0;
  int signal = 0;  // that ended it, or 0
};

// It has our streams, gets the signals that are sent to us, and dies with us. One at a time.
class Child {
 public:
  // `environment` has entries "NAME=value". Throws InvalidInput if the command cannot start.
  Child(const std::vector<std::string>& command, const std::vector<std::string>& environment);
  ~Child();
  Child(const Child&) = delete;
  Child& operator=(const Child&) = delete;

  int pid() const { return pid_; }
  // Can be read once the child has ended. None on kernels before 5.3.
  const Descriptor& end_notice() const { return end_notice_; }
  // Passes on the signals that have come, so call it often. There is no ending until the processes
  // that got one have ended too, since a job outlives its shell while it saves. Never waits.
  std::optional<Ending> ending();

 private:
  void pass_on(int signal);

  int pid_ = 0;
  std::set<int> signalled_;  // beside the child
  Descriptor end_notice_;
  std::optional<Ending> ending_;
};

// Whether this process has been sent the signal since its first child started, and does not ignore
// it.
bool has_received(int signal);

// From now on, processes that descend from this one still do when their parents die.
void adopt_orphans();
// Kills all that descend from this one, and waits until they are gone.
void end_descendants();

// Asks the process to end.
void terminate(int pid);
// Ends this process by the signal, without a core dump.
void end_by_signal(int signal);

// The processes that descend from one, followed from call to call.
class Descendants {
 public:
  explicit Descendants(int root) : root_(root) {}
  // Those alive now, the root included.
  std::vector<int> list();

 private:
  int root_;
  std::map<int, bool> is_ours_;  // by PID
};

// The process's table of mappings as text, or nothing if it is gone or hidden.
std::string mappings_of(int pid);
std::string command_line_of(int pid);

}  // namespace vramgov
