// A stopped thread's registers. All that differs between x86-64 and aarch64 when tracing is here.
#pragma once

#include <elf.h>
#include <linux/audit.h>
#include <sys/ptrace.h>
#include <sys/uio.h>
#include <sys/user.h>

#include <array>
#include <cstdint>

namespace vramgov::sandbox {

using Word = std::uint64_t;

class Registers {
 public:
  // False if the thread was killed meanwhile.
  bool load(pid_t thread) { return transfer(PTRACE_GETREGSET, thread, NT_PRSTATUS, raw_); }

#if defined(__x86_64__)
  static constexpr std::uint32_t kArchitecture = AUDIT_ARCH_X86_64;

  long number() const { return static_cast<long>(raw_.orig_rax); }
  void set_number(long number) { raw_.orig_rax = number; }
  Word argument(int index) const { return raw_.*kArguments.at(index); }
  void set_argument(int index, Word value) { raw_.*kArguments.at(index) = value; }
  long result() const { return static_cast<long>(raw_.rax); }
  void set_result(long result) { raw_.rax = result; }
  // Makes a thread that leaves a call enter it again.
  void rewind() {
    raw_.rip -= 2;
    raw_.rax = raw_.orig_rax;
  }
  void store(pid_t thread) { transfer(PTRACE_SETREGSET, thread, NT_PRSTATUS, raw_); }

 private:
  using Raw = user_regs_struct;
  static constexpr std::array kArguments = {&Raw::rdi, &Raw::rsi, &Raw::rdx,
                                            &Raw::r10, &Raw::r8,  &Raw::r9};
#elif defined(__aarch64__)
  static constexpr std::uint32_t kArchitecture = AUDIT_ARCH_AARCH64;

  long number() const { return static_cast<long>(raw_.regs[8]); }
  void set_number(long number) { raw_.regs[8] = number; }
  Word argument(int index) const { return raw_.regs[index]; }
  void set_argument(int index, Word value) { raw_.regs[index] = value; }
  long result() const { return static_cast<long>(raw_.regs[0]); }
  void set_result(long result) { raw_.regs[0] = result; }
  void rewind() { raw_.pc -= 4; }
  void store(pid_t thread) {
    // The kernel has its own copy of the number. A skipped call has no exit stop to mend x8 in.
    int call = static_cast<int>(number());
    if (call < 0) {
      Registers before;
      if (before.load(thread)) set_number(before.number());
    }
    transfer(PTRACE_SETREGSET, thread, NT_PRSTATUS, raw_);
    transfer(PTRACE_SETREGSET, thread, NT_ARM_SYSTEM_CALL, call);
  }

 private:
#else
#error "The sandbox knows x86-64 and aarch64 only."
#endif

  template <class Request, class Set>
  static bool transfer(Request request, pid_t thread, long kind, Set& set) {
    iovec where{&set, sizeof set};
    return ptrace(request, thread, kind, &where) == 0;
  }

  user_regs_struct raw_{};
};

}  // namespace vramgov::sandbox
