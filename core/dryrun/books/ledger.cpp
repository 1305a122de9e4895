#include "dryrun/books/ledger.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>

#include "dryrun/books/status.h"

namespace vramgov::dryrun {
namespace {

// Locks name single bytes, whatever the file holds there: 0 for the whole, then one for each row.
constexpr int kWholeFile = 0;
int row_lock(int slot) { return slot + 1; }

struct flock lock_on(int byte, short type) {
  struct flock lock{};
  lock.l_type = type;
  lock.l_whence = SEEK_SET;
  lock.l_start = byte;
  lock.l_len = 1;
  return lock;
}

bool set_lock(int file, int command, int byte, short type) {
  auto lock = lock_on(byte, type);
  while (fcntl(file, command, &lock) != 0) {
    if (errno != EINTR) return false;
  }
  return true;
}

bool held_by_another(int file, int byte) {
  auto lock = lock_on(byte, F_WRLCK);
  require(fcntl(file, F_OFD_GETLK, &lock) == 0, kOperatingSystem);
  return lock.l_type != F_UNLCK;
}

class FileLock {
 public:
  FileLock(int file, short type)
      : file_(file), held_(set_lock(file, F_OFD_SETLKW, kWholeFile, type)) {}
  ~FileLock() { set_lock(file_, F_OFD_SETLK, kWholeFile, F_UNLCK); }
  FileLock(const FileLock&) = delete;
  FileLock& operator=(const FileLock&) = delete;

  bool held() const { return held_; }

 private:
  int file_;
  bool held_;
};

}  // namespace

Ledger::Ledger(const std::string& path, Bytes capacity_bytes)
    : file_(open(path.c_str(), O_RDWR | O_CLOEXEC)), capacity_bytes_(capacity_bytes) {
  require(file_ >= 0, kNoDevice);
  own_.pid = getpid();
}

Ledger::~Ledger() { close(file_); }

bool Ledger::take(int index, Bytes bytes) {
  const FileLock lock(file_, F_WRLCK);
  require(lock.held(), kOperatingSystem);
  Bytes left_bytes = capacity_bytes_;
  for (const Row& row : live_rows()) left_bytes -= row.bytes[index];
  if (bytes > left_bytes) return false;
  Row row = own_;
  row.bytes[index] += bytes;
  require(store(row), kOperatingSystem);
  return true;
}

void Ledger::give(int index, Bytes bytes) noexcept {
  const FileLock lock(file_, F_WRLCK);
  // Should the write fail, the next one corrects the file.
  own_.bytes[index] -= bytes;
  store(own_);
}

void Ledger::set_context(int index, bool present) {
  const FileLock lock(file_, F_WRLCK);
  Row row = own_;
  row.has_context[index] = present;
  require(lock.held() && store(row), kOperatingSystem);
}

Bytes Ledger::used_bytes(int index) const {
  Bytes bytes = 0;
  for (const Holder& holder : holders(index)) bytes += holder.bytes;
  return bytes;
}

std::vector<Ledger::Holder> Ledger::holders(int index) const {
  const FileLock lock(file_, F_RDLCK);
  require(lock.held(), kOperatingSystem);
  std::vector<Holder> found;
  for (const Row& row : live_rows()) {
    if (row.bytes[index] > 0 || row.has_context[index]) {
      found.push_back({row.pid, row.bytes[index]});
    }
  }
  return found;
}

std::vector<Ledger::Row> Ledger::live_rows() const {
  struct stat status{};
  require(fstat(file_, &status) == 0, kOperatingSystem);
  std::vector<Row> rows(status.st_size / sizeof(Row));
  const auto size = static_cast<ssize_t>(rows.size() * sizeof(Row));
  require(size == 0 || pread(file_, rows.data(), size, 0) == size, kOperatingSystem);
  std::vector<Row> live;
  for (int slot = 0; slot < static_cast<int>(rows.size()); ++slot) {
    if (slot == slot_) {
      live.push_back(own_);
    } else if (held_by_another(file_, row_lock(slot))) {
      live.push_back(rows[slot]);
    }
  }
  return live;
}

bool Ledger::store(const Row& row) noexcept {
  for (int slot = 0; slot_ < 0; ++slot) {
    if (set_lock(file_, F_OFD_SETLK, row_lock(slot), F_WRLCK)) {
      slot_ = slot;
    } else if (errno != EAGAIN && errno != EACCES) {
      return false;
    }
  }
  if (pwrite(file_, &row, sizeof(Row), slot_ * sizeof(Row)) != sizeof(Row)) return false;
  own_ = row;
  return true;
}

}  // namespace vramgov::dryrun
