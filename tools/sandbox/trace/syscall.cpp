#include "sandbox/trace/syscall.h"

#include <array>
#include <climits>
#include <cstring>

#include "sandbox/files/system.h"

namespace vramgov::sandbox {

void Syscall::read(Word address, void* into, std::size_t bytes) const {
  const iovec here{into, bytes};
  const iovec there{reinterpret_cast<void*>(address), bytes};
  const std::size_t moved = checked(process_vm_readv(thread_, &here, 1, &there, 1, 0));
  if (moved != bytes) throw Failure(EFAULT);
}

void Syscall::write(Word address, std::string_view bytes) const {
  const iovec here{const_cast<char*>(bytes.data()), bytes.size()};
  const iovec there{reinterpret_cast<void*>(address), bytes.size()};
  const std::size_t moved = checked(process_vm_writev(thread_, &here, 1, &there, 1, 0));
  if (moved != bytes.size()) throw Failure(EFAULT);
}

std::string Syscall::path(int index) const {
  std::string text;
  std::array<char, 4096> part;
  while (text.size() < PATH_MAX) {
    // The next page may not be mapped.
    const Word address = word(index) + text.size();
    const std::size_t bytes = part.size() - address % part.size();
    read(address, part.data(), bytes);
    const std::size_t length = strnlen(part.data(), bytes);
    text.append(part.data(), length);
    if (length < bytes) break;
  }
  if (text.size() >= PATH_MAX) throw Failure(ENAMETOOLONG);
  return text;
}

Word Syscall::stage(std::string_view bytes) {
  const std::size_t offset = (staged_.size() + sizeof(Word) - 1) / sizeof(Word) * sizeof(Word);
  if (offset + bytes.size() > kBufferBytes) throw Failure(ENAMETOOLONG);
  staged_.resize(offset);
  staged_ += bytes;
  return buffer_ + offset;
}

Word Syscall::stage_path(const std::string& path) { return stage({path.c_str(), path.size() + 1}); }

void Syscall::set(int index, Word value) {
  registers_.set_argument(index, value);
  changed_ = true;
}

void Syscall::become(long number, std::initializer_list<Word> arguments) {
  registers_.set_number(number);
  int index = 0;
  for (const Word argument : arguments) set(index++, argument);
}

}  // namespace vramgov::sandbox
