// Follows every thread of the command, and applies the rules to the calls that the filter stops.
#pragma once

#include <functional>
#include <optional>
#include <unordered_map>
#include <vector>

#include "sandbox/calls/rules.h"

namespace vramgov::sandbox {

// Only the thread that attached to the command may use it.
class Tracer {
 public:
  Tracer(SandboxState& sandbox, const std::vector<Rule>& rules, pid_t command);
  Tracer(const Tracer&) = delete;
  Tracer& operator=(const Tracer&) = delete;
  // Kills every process, and waits until all are gone.
  ~Tracer();

  // Returns the command's wait status. `on_start` is called before its first instruction.
  int run(const std::function<void()>& on_start);

 private:
  // A changed call that is under way. Compilers count on its argument registers being preserved.
  struct Pending {
    Registers original;
    std::optional<long> answer;
    bool maps_buffer = false;
    bool entered = false;
  };
  struct Thread {
    // Below the stack pointer will not do: goroutines have neighbours there.
    Word buffer = 0;
    std::optional<Pending> pending;
  };

  void enter(pid_t id, Thread& thread);
  void leave(pid_t id, Thread& thread, Pending& pending);

  SandboxState& world_;
  std::unordered_map<long, Handler> handlers_;
  pid_t command_;
  std::unordered_map<pid_t, Thread> threads_;
  // gVisor, like Linux before 4.8, stops once more between the filter and the call.
  bool stops_on_entry_ = false;
};

}  // namespace vramgov::sandbox
