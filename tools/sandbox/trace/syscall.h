// A system call that a thread is about to make, and what is to become of it.
#pragma once

#include <initializer_list>
#include <optional>
#include <string>
#include <string_view>

#include "sandbox/trace/registers.h"

namespace vramgov::sandbox {

template <class Value>
std::string_view bytes_of(const Value& value) {
  return {reinterpret_cast<const char*>(&value), sizeof value};
}

// Left alone, it goes ahead as it is. Access to the thread's memory throws Failure.
class Syscall {
 public:
  // Enough for two paths.
  static constexpr std::size_t kBufferBytes = 16384;

  // `buffer` is memory of ours in the thread's process, or zero if there is none yet.
  Syscall(pid_t thread, const Registers& registers, Word buffer)
      : thread_(thread), registers_(registers), buffer_(buffer) {}

  pid_t thread() const { return thread_; }
  Word word(int index) const { return registers_.argument(index); }
  int integer(int index) const { return static_cast<int>(word(index)); }
  std::string path(int index) const;

  void read(Word address, void* into, std::size_t bytes) const;
  void write(Word address, std::string_view bytes) const;

  // Returns the address at which the kernel will find `bytes`.
  Word stage(std::string_view bytes);
  Word stage_path(const std::string& path);
  void set(int index, Word value);
  void become(long number, std::initializer_list<Word> arguments);

  // The thread gets `result`: in place of the call, or if it was changed, after its success.
  void answer(long result) { answer_ = result; }

  const Registers& registers() const { return registers_; }
  bool changed() const { return changed_; }
  const std::string& staged() const { return staged_; }
  std::optional<long> given_answer() const { return answer_; }

 private:
  pid_t thread_;
  Registers registers_;
  Word buffer_;
  std::string staged_;
  bool changed_ = false;
  std::optional<long> answer_;
};

}  // namespace vramgov::sandbox
