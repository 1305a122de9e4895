#include "sandbox/files/system.h"

#include <dirent.h>
#include <fcntl.h>

#include <array>
#include <climits>
#include <memory>

namespace vramgov::sandbox {

void append(std::string& folder, std::string_view name) {
  if (!folder.ends_with('/')) folder += '/';
  folder += name;
}

std::string joined(std::string folder, std::string_view name) {
  append(folder, name);
  return folder;
}

std::string parent_of(std::string_view path) {
  const std::size_t slash = path.rfind('/');
  return std::string(path.substr(0, slash == 0 ? 1 : slash));
}

std::string_view name_of(std::string_view path) { return path.substr(path.rfind('/') + 1); }

bool is_within(std::string_view path, std::string_view folder) {
  return path.starts_with(folder) && (path.size() == folder.size() || path[folder.size()] == '/');
}

std::optional<struct stat> status_of(const std::string& path) {
  struct stat status{};
  if (lstat(path.c_str(), &status) == 0) return status;
  if (errno != ENOENT) throw Failure(errno);
  return std::nullopt;
}

std::string link_text(const std::string& path) {
  std::array<char, PATH_MAX> text;
  const ssize_t length = checked(readlink(path.c_str(), text.data(), text.size()));
  return {text.data(), static_cast<std::size_t>(length)};
}

std::vector<Entry> entries_of(int base, const std::string& path) {
  const int opened =
      checked(openat(base, path.c_str(), O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC));
  const auto close_folder = [](DIR* folder) { closedir(folder); };
  const std::unique_ptr<DIR, decltype(close_folder)> folder(fdopendir(opened));
  if (!folder) {
    close(opened);
    throw Failure(ENOMEM);
  }
  std::vector<Entry> entries;
  while (const dirent* entry = readdir(folder.get())) {
    const std::string_view name = entry->d_name;
    if (name == "." || name == "..") continue;
    entries.push_back({std::string(name), entry->d_ino, entry->d_type});
  }
  return entries;
}

std::string text_of(const std::string& path) {
  const int opened = open(path.c_str(), O_RDONLY | O_CLOEXEC);
  if (opened < 0) return {};
  const Descriptor file(opened);
  std::string text;
  std::array<char, 16384> part;
  for (ssize_t length = 0; (length = read(file.get(), part.data(), part.size())) > 0;) {
    text.append(part.data(), length);
  }
  return text;
}

}  // namespace vramgov::sandbox
