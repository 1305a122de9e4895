#include "sandbox/trace/watchdog.h"

#include <unistd.h>

#include <chrono>

#include "base/error.h"

namespace vramgov::sandbox {
namespace {

using Clock = std::chrono::steady_clock;

constexpr timespec kPause = {0, 50'000'000};
// Measuring a copy of many files is to take a small share of the time.
constexpr int kRestPerMeasuring = 20;

sigset_t endings() {
  sigset_t signals;
  sigemptyset(&signals);
  for (const int signal : {SIGTERM, SIGINT, SIGHUP, SIGQUIT, SIGPIPE}) sigaddset(&signals, signal);
  return signals;
}

// PR_SET_PDEATHSIG would fire as soon as the parent's starting thread ends.
void watch(pid_t parent, Scratch& scratch) {
  const sigset_t signals = endings();
  Clock::time_point due = Clock::now();
  while (sigtimedwait(&signals, nullptr, &kPause) < 0 && getppid() == parent) {
    if (const auto start = Clock::now(); start >= due) {
      scratch.measure();
      due = start + (Clock::now() - start) * kRestPerMeasuring;
    }
    scratch.require_room(0);
  }
}

}  // namespace

sigset_t Watchdog::block_signals() {
  const sigset_t signals = endings();
  sigset_t former;
  sigprocmask(SIG_BLOCK, &signals, &former);
  return former;
}

Watchdog::Watchdog(pid_t parent, pid_t command, Scratch& scratch, std::string& problem)
    : scratch_(scratch), thread_([parent, command, &scratch, &problem] {
        try {
          watch(parent, scratch);
        } catch (const Error& error) {
          problem = error.what();
        }
        if (!scratch.abandoned()) kill(command, SIGKILL);
        scratch.abandon();
      }) {}

Watchdog::~Watchdog() {
  scratch_.abandon();
  kill(getpid(), SIGTERM);
  thread_.join();
}

}  // namespace vramgov::sandbox
