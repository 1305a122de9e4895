#include "os/disk.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include <cerrno>
#include <cstdint>
#include <cstdio>

#include "base/rounding.h"

namespace vramgov {

Disk& Disk::real() {
  static Disk disk;
  return disk;
}

int Disk::make_folder(const Path& path) { return mkdir(path.c_str(), 0777); }

int Disk::create(const Path& path) {
  return open(path.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
}

Bytes Disk::write(int file, std::span<const std::byte> data) {
  return ::write(file, data.data(), data.size());
}

int Disk::sync(int file) { return fsync(file); }

int Disk::rename(const Path& from, const Path& to) { return ::rename(from.c_str(), to.c_str()); }

int Disk::remove_all(const Path& path) {
  std::error_code failure;
  std::filesystem::remove_all(path, failure);
  errno = failure.value();
  return failure ? -1 : 0;
}

// Some network and FUSE file systems give zeros for all their figures.
Bytes Disk::free_bytes(const Path& folder) {
  struct statvfs disk{};
  if (statvfs(folder.c_str(), &disk) != 0 || disk.f_blocks == 0) return -1;
  return static_cast<Bytes>(disk.f_bavail * disk.f_frsize);
}

NewFile::NewFile(Disk& disk, Path path)
    : disk_(&disk), path_(std::move(path)), file_(disk.create(path_)) {
  if (!file_) throw system_failure("Cannot create " + path_.string());
}

void NewFile::append(std::span<const std::byte> data) {
  while (!data.empty()) {
    const Bytes lag_bytes = size_bytes_ % kBlockBytes;
    const bool is_in_step = reinterpret_cast<std::intptr_t>(data.data()) % kBlockBytes == lag_bytes;
    Bytes part_bytes = std::ssize(data);
    const bool is_large = may_go_direct_ && is_in_step && part_bytes >= kMiB;
    if (is_large) {
      part_bytes = lag_bytes > 0 ? kBlockBytes - lag_bytes : round_down(part_bytes, kBlockBytes);
    }
    const bool is_direct = is_large && lag_bytes == 0;
    const Bytes done = fcntl(file_.number(), F_SETFL, is_direct ? O_DIRECT : 0) != 0 && is_direct
                           ? -1
                           : disk_->write(file_.number(), data.first(part_bytes));
    if (done < 0 && (errno == EINTR || (errno == EINVAL && is_direct))) {
      may_go_direct_ &= errno == EINTR;
      continue;
    }
    if (done == 0) errno = ENOSPC;
    if (done <= 0) throw system_failure("Cannot write " + path_.string());
    if (done >= kMiB) sync_file_range(file_.number(), size_bytes_, done, SYNC_FILE_RANGE_WRITE);
    data = data.subspan(done);
    size_bytes_ += done;
  }
}

// A failed fsync may have dropped the pages, so it is never tried again.
void NewFile::sync() {
  if (disk_->sync(file_.number()) != 0) throw system_failure("Cannot flush " + path_.string());
}

void make_folders(Disk& disk, const Path& path) {
  std::error_code ignored;
  if (std::filesystem::is_directory(path, ignored)) return;
  make_folders(disk, path.parent_path());
  if (disk.make_folder(path) != 0) {
    const Error failure = system_failure("Cannot make the folder " + path.string());
    if (!std::filesystem::is_directory(path, ignored)) throw Error(failure);
  }
  sync_folder(disk, path.parent_path());
}

// EINVAL is how a file system says that its folders need no flush.
void sync_folder(Disk& disk, const Path& path) {
  const Descriptor folder(open(path.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  if (!folder || (disk.sync(folder.number()) != 0 && errno != EINVAL)) {
    throw system_failure("Cannot flush the folder " + path.string());
  }
}

std::vector<std::string> names_in(const Path& folder) {
  std::vector<std::string> names;
  std::error_code failure;
  for (std::filesystem::directory_iterator entry(folder, failure), end; entry != end;
       entry.increment(failure)) {
    names.push_back(entry->path().filename());
  }
  errno = failure.value();
  if (failure && errno != ENOENT) throw system_failure("Cannot list " + folder.string());
  return names;
}

StoredFile::StoredFile(Path path)
    : path_(std::move(path)),
      file_(open(path_.c_str(), O_RDONLY | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC)) {
  struct stat about{};
  if (!file_ && errno == ELOOP) throw Error(path_.filename().string() + " is a link.");
  if (!file_ || fstat(file_.number(), &about) != 0) {
    throw system_failure("Cannot open " + path_.filename().string());
  }
  if (!S_ISREG(about.st_mode)) throw Error(path_.filename().string() + " is not a plain file.");
  size_bytes_ = about.st_size;
}

void StoredFile::read(Bytes offset_bytes, std::span<std::byte> into) const {
  while (!into.empty()) {
    const Bytes done = pread(file_.number(), into.data(), into.size(), offset_bytes);
    if (done < 0 && errno == EINTR) continue;
    if (done == 0) errno = ENODATA;
    if (done <= 0) throw system_failure("Cannot read " + path_.filename().string());
    into = into.subspan(done);
    offset_bytes += done;
  }
}

}  // namespace vramgov
