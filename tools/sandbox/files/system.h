// Paths, descriptors and system calls whose errors go to the sandboxed program.
#pragma once

#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <exception>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace vramgov::sandbox {

// The errno with which the program's call ends.
struct Failure : std::exception {
  explicit Failure(int error) : code(error) {}
  int code;
};

template <class Result>
Result checked(Result result) {
  if (result < 0) throw Failure(errno);
  return result;
}

class Descriptor {
 public:
  explicit Descriptor(int number) : number_(checked(number)) {}
  Descriptor(Descriptor&& other) noexcept : number_(std::exchange(other.number_, -1)) {}
  ~Descriptor() {
    if (number_ >= 0) close(number_);
  }
  int get() const { return number_; }

 private:
  int number_;
};

struct Entry {
  std::string name;
  ino_t inode;
  unsigned char type;  // DT_REG and so on
};

void append(std::string& folder, std::string_view name);
std::string joined(std::string folder, std::string_view name);
std::string parent_of(std::string_view path);
std::string_view name_of(std::string_view path);

// Whether `path` is `folder` or lies in it.
bool is_within(std::string_view path, std::string_view folder);

// Of a link itself. Nothing if there is no such entry.
std::optional<struct stat> status_of(const std::string& path);

std::string link_text(const std::string& path);

// Without "." and "..". `path` may be relative to the descriptor `base`.
std::vector<Entry> entries_of(int base, const std::string& path);

// Empty if the file cannot be read.
std::string text_of(const std::string& path);

}  // namespace vramgov::sandbox
