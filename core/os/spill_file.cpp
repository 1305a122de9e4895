#include "os/spill_file.h"

#include <fcntl.h>
#include <linux/magic.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/vfs.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdlib>
#include <optional>
#include <vector>

namespace vramgov {
namespace {

// A disk that we filled to the brim would fail the job's checkpoints, and everyone else's.
constexpr Bytes kMostKeptFreeBytes = kGiB;

std::optional<std::string> obstacle_in(const std::string& folder, Bytes size_bytes) {
  struct statfs disk{};
  if (statfs((folder + "/").c_str(), &disk) != 0) return folder + " is not a folder";
  if (disk.f_type == TMPFS_MAGIC || disk.f_type == RAMFS_MAGIC) {
    return folder + " is in RAM, not on a disk";
  }
  if (access(folder.c_str(), W_OK | X_OK) != 0) return folder + " is not writable";
  const auto free_bytes = static_cast<Bytes>(disk.f_bavail * disk.f_bsize);
  const Bytes kept_bytes = std::min<Bytes>(kMostKeptFreeBytes, disk.f_blocks * disk.f_bsize / 50);
  if (size_bytes <= free_bytes - kept_bytes) return std::nullopt;
  return folder + " has " + format_size(free_bytes) + " free (" + format_size(kept_bytes) +
         " is left to others)";
}

std::vector<std::string> candidates(const std::string& named) {
  if (!named.empty()) return {named};
  std::vector<std::string> folders = {"/var/tmp", "/tmp"};
  const char* temporary = std::getenv("TMPDIR");
  if (temporary != nullptr && *temporary != 0) {
    std::erase(folders, temporary);
    folders.insert(folders.begin(), temporary);
  }
  return folders;
}

Descriptor open_unnamed(const std::string& folder) {
  if (Descriptor file{open(folder.c_str(), O_TMPFILE | O_EXCL | O_RDWR | O_CLOEXEC, 0600)}) {
    return file;
  }
  std::string path = folder + "/vramgov-spill-XXXXXX";
  Descriptor file(mkostemp(path.data(), O_CLOEXEC));
  if (!file) throw system_failure("Cannot make a spill file in " + folder);
  unlink(path.c_str());
  return file;
}

}  // namespace

std::string SpillFile::choose_folder(const std::string& folder, Bytes size_bytes) {
  std::string obstacles;
  for (const std::string& candidate : candidates(folder)) {
    const auto obstacle = obstacle_in(candidate, size_bytes);
    if (!obstacle) return candidate;
    obstacles += (obstacles.empty() ? "" : "; ") + *obstacle;
  }
  throw InvalidInput("Cannot spill " + format_size(size_bytes) + ": " + obstacles +
                     ". Spill less, or name a folder on a disk with --spill-dir or spill_dir=.");
}

Bytes SpillFile::room_bytes(const std::string& folder) {
  Bytes most_bytes = 0;
  for (const std::string& candidate : candidates(folder)) {
    struct statfs disk{};
    if (obstacle_in(candidate, 0) || statfs(candidate.c_str(), &disk) != 0) continue;
    most_bytes = std::max<Bytes>(most_bytes, disk.f_bavail * disk.f_bsize - kMostKeptFreeBytes);
  }
  return most_bytes;
}

SpillFile::SpillFile(const std::string& folder, Bytes size_bytes) {
  const std::string chosen = choose_folder(folder, size_bytes);
  file_ = open_unnamed(chosen);
  int failure = EINTR;
  while (failure == EINTR) failure = posix_fallocate(file_.number(), 0, size_bytes);
  if (failure == 0) return;
  errno = failure;
  throw system_failure("Cannot claim " + format_size(size_bytes) + " for spill in " + chosen);
}

bool SpillFile::map(std::byte* start, Bytes size_bytes, Bytes offset_bytes,
                    bool shared) const noexcept {
  const int flags = MAP_FIXED | (shared ? MAP_SHARED : MAP_PRIVATE | MAP_NORESERVE);
  return mmap(start, size_bytes, PROT_READ | PROT_WRITE, flags, file_.number(), offset_bytes) !=
         MAP_FAILED;
}

bool SpillFile::write(const std::byte* from, Bytes size_bytes, Bytes offset_bytes) const noexcept {
  for (Bytes done = 0; done < size_bytes;) {
    const ssize_t part =
        pwrite(file_.number(), from + done, size_bytes - done, offset_bytes + done);
    if (part <= 0 && errno != EINTR) return false;
    done += std::max<ssize_t>(part, 0);
  }
  return true;
}

Bytes page_bytes() { return sysconf(_SC_PAGESIZE); }

std::byte* map_blank(Bytes size_bytes) noexcept {
  void* start = mmap(nullptr, size_bytes, PROT_READ | PROT_WRITE,
                     MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  return start != MAP_FAILED ? static_cast<std::byte*>(start) : nullptr;
}

void unmap(std::byte* start, Bytes size_bytes) noexcept { munmap(start, size_bytes); }

void forbid(std::byte* start, Bytes size_bytes) noexcept { mprotect(start, size_bytes, PROT_NONE); }

}  // namespace vramgov
