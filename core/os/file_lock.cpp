#include "os/file_lock.h"

#include <fcntl.h>
#include <pthread.h>
#include <sys/file.h>

#include <cerrno>
#include <mutex>
#include <set>

namespace vramgov {
namespace {

struct Locks {
  std::mutex mutex;
  std::set<FileLock*> all;
};

Locks& locks() {
  static auto* const locks = new Locks;  // a lock may outlive static objects
  return *locks;
}

// It belongs to the open file, so a reader in the holder's own process sees it too.
struct flock whole_file(short type) {
  struct flock lock{};
  lock.l_type = type;
  lock.l_whence = SEEK_SET;
  return lock;
}

int set_lock(const Descriptor& file, FileLock::Kind kind, bool takes) {
  if (kind == FileLock::kFlock) return flock(file.number(), takes ? LOCK_EX | LOCK_NB : LOCK_UN);
  struct flock lock = whole_file(takes ? F_WRLCK : F_UNLCK);
  return fcntl(file.number(), F_OFD_SETLK, &lock);
}

}  // namespace

std::optional<bool> FileLock::is_taken(const std::filesystem::path& path) {
  const Descriptor file(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
  if (!file && errno == ENOENT) return false;
  struct flock lock = whole_file(F_WRLCK);
  if (fcntl(file.number(), F_OFD_GETLK, &lock) != 0) return std::nullopt;
  return lock.l_type != F_UNLCK;
}

FileLock::FileLock(const std::filesystem::path& path, Kind kind) : path_(path), kind_(kind) {
  std::error_code failure;
  std::filesystem::create_directories(path.parent_path(), failure);
  errno = failure.value();
  if (failure) throw_file_failure("create", path.parent_path());
  [[maybe_unused]] static const int once =
      pthread_atfork([] { locks().mutex.lock(); }, [] { locks().mutex.unlock(); }, drop_all);
  const std::lock_guard guard(locks().mutex);
  file_ = Descriptor(open(path.c_str(), O_RDWR | O_CREAT | O_NOFOLLOW | O_CLOEXEC, kAsUmaskAllows));
  if (!file_) throw_file_failure("write in", path.parent_path());
  is_held_ = set_lock(file_, kind, true) == 0 || (errno != EAGAIN && errno != EACCES);
  locks().all.insert(this);
}

FileLock::~FileLock() { release(); }

// A child that has only just been forked may not have dropped its copy yet.
void FileLock::release() {
  const std::lock_guard guard(locks().mutex);
  if (std::exchange(is_held_, false)) set_lock(file_, kind_, false);
  locks().all.erase(this);
}

void FileLock::drop_all() {
  for (FileLock* lock : locks().all) {
    lock->file_ = Descriptor();
    lock->is_held_ = false;
  }
  locks().mutex.unlock();
}

}  // namespace vramgov
