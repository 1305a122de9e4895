// Starting the command, traced and filtered.
#pragma once

#include <csignal>
#include <string>
#include <vector>

#include "sandbox/calls/rules.h"

namespace vramgov::sandbox {

struct Command {
  const char* program;
  char** arguments;
  char** environment;
  sigset_t blocked_signals;
};

// The child first makes the folder `probe`, by which the caller can tell that rules take effect.
// What goes wrong in the child is reported by the child. Call it before starting any thread.
pid_t launch(const Command& command, const std::vector<Rule>& rules, const std::string& probe);

}  // namespace vramgov::sandbox
