// Ends the run when asked to, when the parent is gone, or when the copy grows too large.
#pragma once

#include <csignal>
#include <string>
#include <thread>

#include "sandbox/files/scratch.h"

namespace vramgov::sandbox {

// It only kills the command's first process. The tracer sees that and does the rest.
class Watchdog {
 public:
  // Leaves the signals that ask for an end to the watchdog. Returns the former mask.
  static sigset_t block_signals();

  // `problem` gets the cause if the copy was too large. Read it after the watchdog's end.
  Watchdog(pid_t parent, pid_t command, Scratch& scratch, std::string& problem);
  Watchdog(const Watchdog&) = delete;
  Watchdog& operator=(const Watchdog&) = delete;
  ~Watchdog();

 private:
  Scratch& scratch_;
  std::thread thread_;
};

}  // namespace vramgov::sandbox
