#include "sandbox/trace/tracer.h"

#include <sys/mman.h>
#include <sys/syscall.h>
#include <sys/wait.h>

#include <csignal>

namespace vramgov::sandbox {
namespace {

constexpr int kCallStop = SIGTRAP | 0x80;

void skip(pid_t id, Registers registers, long result) {
  registers.set_number(-1);
  registers.set_result(result);
  registers.store(id);
}

}  // namespace

Tracer::Tracer(SandboxState& sandbox, const std::vector<Rule>& rules, pid_t command)
    : world_(sandbox), command_(command) {
  for (const Rule& rule : rules) {
    if (rule.handle != nullptr) handlers_[rule.number] = rule.handle;
  }
  threads_[command] = {};
}

Tracer::~Tracer() {
  for (const auto& [id, thread] : threads_) kill(id, SIGKILL);
  // One that is born meanwhile stops before it runs.
  int status = 0;
  for (pid_t id = 0; (id = waitpid(-1, &status, __WALL)) > 0;) {
    if (WIFSTOPPED(status)) kill(id, SIGKILL);
  }
}

int Tracer::run(const std::function<void()>& on_start) {
  for (bool started = false;;) {
    int status = 0;
    const pid_t id = checked(waitpid(-1, &status, __WALL));
    if (!WIFSTOPPED(status)) {
      threads_.erase(id);
      if (id == command_) return status;
      continue;
    }
    Thread& thread = threads_[id];
    const int event = status >> 16;
    const int signal = WSTOPSIG(status);
    long delivered = 0;
    if (event == PTRACE_EVENT_SECCOMP) {
      enter(id, thread);
    } else if (event == PTRACE_EVENT_EXEC) {
      // A thread that runs a program takes over the id of its process.
      unsigned long former = id;
      ptrace(PTRACE_GETEVENTMSG, id, nullptr, &former);
      if (static_cast<pid_t>(former) != id) threads_.erase(static_cast<pid_t>(former));
      thread = {};
      if (!std::exchange(started, true)) on_start();
    } else if (event == PTRACE_EVENT_STOP && signal != SIGTRAP) {
      ptrace(PTRACE_LISTEN, id, nullptr, nullptr);
      continue;
    } else if (signal == kCallStop) {
      if (thread.pending) leave(id, thread, *thread.pending);
    } else if (event == 0) {
      delivered = signal;
    }
    ptrace(thread.pending ? PTRACE_SYSCALL : PTRACE_CONT, id, nullptr, delivered);
  }
}

void Tracer::enter(pid_t id, Thread& thread) {
  Registers original;
  if (!original.load(id)) return;
  Syscall call(id, original, thread.buffer);
  bool maps_buffer = false;
  try {
    const auto handler = handlers_.find(original.number());
    if (handler == handlers_.end()) throw Failure(ENOSYS);
    handler->second(world_, call);
    maps_buffer = !call.staged().empty() && thread.buffer == 0;
    if (maps_buffer) {
      call.become(SYS_mmap, {0, Syscall::kBufferBytes, PROT_READ | PROT_WRITE,
                             MAP_PRIVATE | MAP_ANONYMOUS, static_cast<Word>(-1), 0});
    } else if (!call.staged().empty()) {
      call.write(thread.buffer, call.staged());
    }
  } catch (const Failure& failure) {
    skip(id, original, -failure.code);
    return;
  }
  if (call.changed()) {
    Registers(call.registers()).store(id);
    thread.pending = {original, call.given_answer(), maps_buffer};
  } else if (const auto answer = call.given_answer()) {
    skip(id, original, *answer);
  }
}

void Tracer::leave(pid_t id, Thread& thread, Pending& pending) {
  Registers now;
  if (!now.load(id)) return;
  const long result = now.result();
  // The first changed call is an mmap, which has that result only before it has run.
  stops_on_entry_ |= pending.maps_buffer && result == -ENOSYS;
  if (stops_on_entry_ && !std::exchange(pending.entered, true)) return;
  if (result >= 0 && pending.maps_buffer) {
    thread.buffer = result;
    pending.original.rewind();
  } else {
    pending.original.set_result(result < 0 ? result : pending.answer.value_or(result));
  }
  pending.original.store(id);
  thread.pending.reset();
}

}  // namespace vramgov::sandbox
