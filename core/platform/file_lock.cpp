#include "platform/file_lock.h"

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

}  // namespace

FileLock::FileLock(const std::filesystem::path& path) {
  [[maybe_unused]] static const int once =
      pthread_atfork([] { locks().mutex.lock(); }, [] { locks().mutex.unlock(); }, drop_all);
  const std::lock_guard guard(locks().mutex);
  file_ = Descriptor(open(path.c_str(), O_RDWR | O_CREAT | O_NOFOLLOW | O_CLOEXEC, 0666));
  if (!file_) throw system_failure("Cannot write in " + path.parent_path().string());
  is_held_ = flock(file_.number(), LOCK_EX | LOCK_NB) == 0 || errno != EWOULDBLOCK;
  locks().all.insert(this);
}

FileLock::~FileLock() { release(); }

// A child that has only just been forked may not have dropped its copy yet.
void FileLock::release() {
  const std::lock_guard guard(locks().mutex);
  if (std::exchange(is_held_, false)) flock(file_.number(), LOCK_UN);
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
