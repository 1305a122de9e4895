#include "sandbox/trace/launch.h"

#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/statfs.h>
#include <sys/wait.h>

#include <array>
#include <cstring>

#include "base/error.h"
#include "sandbox/trace/filter.h"
#include "sandbox/trace/report.h"

namespace vramgov::sandbox {
namespace {

constexpr long kOptions = PTRACE_O_EXITKILL | PTRACE_O_TRACESECCOMP | PTRACE_O_TRACESYSGOOD |
                          PTRACE_O_TRACEEXEC | PTRACE_O_TRACECLONE | PTRACE_O_TRACEFORK |
                          PTRACE_O_TRACEVFORK;

std::string cause() { return std::string(" (") + std::strerror(errno) + ")"; }

[[noreturn]] void become_command(const Command& command, const std::vector<Rule>& rules,
                                 const std::string& probe) {
  const int reports = fcntl(STDOUT_FILENO, F_DUPFD_CLOEXEC, STDERR_FILENO + 1);
  dup2(STDERR_FILENO, STDOUT_FILENO);
  // A signal to its own group must miss the supervisor.
  setpgid(0, 0);
  // The kernel would write a core file into the real folder.
  const rlimit none{0, 0};
  setrlimit(RLIMIT_CORE, &none);
  sigprocmask(SIG_SETMASK, &command.blocked_signals, nullptr);
  if (!install_filter(make_filter(rules))) {
    report("error", "this system refuses seccomp filters" + cause() + ".", reports);
  } else if (struct statfs disk{};
             mkdir(probe.c_str(), S_IRWXU) != 0 || statfs(probe.c_str(), &disk) != 0) {
    report("error",
           "a trial write could not be redirected" + cause() +
               ". The system must allow process_vm_readv and process_vm_writev.",
           reports);
  } else {
    execve(command.program, command.arguments, command.environment);
    report("unrunnable", std::strerror(errno), reports);
  }
  _exit(1);
}

}  // namespace

pid_t launch(const Command& command, const std::vector<Rule>& rules, const std::string& probe) {
  checked(prctl(PR_SET_CHILD_SUBREAPER, 1));
  std::array<int, 2> gate{};
  checked(pipe2(gate.data(), O_CLOEXEC));
  const pid_t child = checked(fork());
  char go = 0;
  if (child == 0) {
    close(gate[1]);
    if (read(gate[0], &go, 1) != 1) _exit(1);
    become_command(command, rules, probe);
  }
  const Descriptor reading(gate[0]);
  const Descriptor writing(gate[1]);
  if (ptrace(PTRACE_SEIZE, child, nullptr, kOptions) != 0) {
    const std::string why = cause();
    kill(child, SIGKILL);
    waitpid(child, nullptr, 0);
    throw Error("this system refuses ptrace" + why +
                ". Leave any debugger, strace or other sandbox; kernel.yama.ptrace_scope must be "
                "0 or 1, and a container must allow ptrace.");
  }
  checked(write(writing.get(), &go, 1));
  return child;
}

}  // namespace vramgov::sandbox
