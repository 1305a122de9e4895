#include "dryrun/books/ledger.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>

#include "dryrun/books/status.h"

namespace vramgov::dryrun {
namespace {

// Locks name single bytes, whatever the file holds there: 0 for the whole, then one for each row.
constexpr int kWholeFile = 0;
// A hand-over leaves hundreds of dead rows, which are passed over so many at a time.
constexpr int kRunOfRows = 64;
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

// The end of another's lock on some of the bytes, or 0.
off_t locked_until(int file, int first_byte, int bytes = 1) {
  auto lock = lock_on(first_byte, F_WRLCK);
  lock.l_len = bytes;
  require(fcntl(file, F_OFD_GETLK, &lock) == 0, kOperatingSystem);
  return lock.l_type == F_UNLCK ? 0 : lock.l_start + lock.l_len;
}

bool is_same_file(int first, int second) {
  struct stat one{};
  struct stat other{};
  return fstat(first, &one) == 0 && fstat(second, &other) == 0 && one.st_dev == other.st_dev &&
         one.st_ino == other.st_ino;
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

Ledger::Ledger(const std::string& path, Bytes capacity_bytes, Bytes pinned_limit_bytes)
    : file_(open(path.c_str(), O_RDWR | O_CLOEXEC)),
      capacity_bytes_(capacity_bytes),
      pinned_limit_bytes_(pinned_limit_bytes) {
  require(file_ >= 0, kNoDevice);
  own_.pid = getpid();
}

Ledger::~Ledger() { close(file_); }

bool Ledger::take(int index, Bytes bytes) {
  const FileLock lock(file_, F_WRLCK);
  require(lock.held(), kOperatingSystem);
  Bytes left_bytes = index == kHost ? pinned_limit_bytes_ : capacity_bytes_;
  for (const Row& row : live_rows()) left_bytes -= row.bytes[index];
  if (bytes > left_bytes) return false;
  Row row = own_;
  row.bytes[index] += bytes;
  require(store(row), kOperatingSystem);
  peak_pinned_bytes_ = std::max(peak_pinned_bytes_, own_pinned_bytes());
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

Ledger::Share Ledger::share(int index, Bytes bytes) {
  const FileLock lock(file_, F_WRLCK);
  Row shared{.pid = own_.pid};
  shared.bytes[index] = bytes;
  Row own = own_;
  own.bytes[index] -= bytes;
  const int slot = lock_free_slot();
  require(lock.held() && slot >= 0 && write(slot, shared) && store(own) &&
              set_lock(file_, F_OFD_SETLK, row_lock(slot), F_RDLCK),
          kOperatingSystem);
  joins_[slot] = 1;
  return {slot, index, bytes};
}

// Its position names the slot.
int Ledger::descriptor_of(const Share& share) const {
  const int descriptor =
      open(("/proc/self/fd/" + std::to_string(file_)).c_str(), O_RDONLY | O_CLOEXEC);
  require(descriptor >= 0, kOperatingSystem);
  if (!set_lock(descriptor, F_OFD_SETLK, row_lock(share.slot), F_RDLCK) ||
      lseek(descriptor, row_lock(share.slot), SEEK_SET) < 0) {
    close(descriptor);
    throw Failure{kOperatingSystem};
  }
  return descriptor;
}

Ledger::Share Ledger::join(int descriptor) {
  require(is_same_file(descriptor, file_));
  const int slot = static_cast<int>(lseek(descriptor, 0, SEEK_CUR)) - row_lock(0);
  const FileLock lock(file_, F_WRLCK);
  Row row;
  require(slot >= 0 && pread(file_, &row, sizeof(Row), slot * sizeof(Row)) == sizeof(Row));
  row.pid = own_.pid;
  require(lock.held() && set_lock(file_, F_OFD_SETLK, row_lock(slot), F_RDLCK) && write(slot, row),
          kOperatingSystem);
  ++joins_[slot];
  const auto* bytes = std::ranges::max_element(row.bytes);
  return {slot, static_cast<int>(bytes - row.bytes.data()), *bytes};
}

void Ledger::leave(const Share& share) noexcept {
  const auto joins = joins_.find(share.slot);
  if (--joins->second > 0) return;
  joins_.erase(joins);
  set_lock(file_, F_OFD_SETLK, row_lock(share.slot), F_UNLCK);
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
    if (row.bytes[index] == 0 && !row.has_context[index]) continue;
    if (const auto same = std::ranges::find(found, row.pid, &Holder::pid); same != found.end()) {
      same->bytes += row.bytes[index];
    } else {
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
  off_t locked_end = 0;
  off_t unlocked_end = 0;
  for (int slot = 0; slot < static_cast<int>(rows.size()); ++slot) {
    if (slot == slot_) {
      live.push_back(own_);
    } else if (joins_.contains(slot)) {
      live.push_back(rows[slot]);
    } else if (row_lock(slot) >= unlocked_end) {
      if (row_lock(slot) >= locked_end) locked_end = locked_until(file_, row_lock(slot));
      if (row_lock(slot) < locked_end) {
        live.push_back(rows[slot]);
      } else if (locked_until(file_, row_lock(slot), kRunOfRows) == 0) {
        unlocked_end = row_lock(slot) + kRunOfRows;
      }
    }
  }
  return live;
}

// -1 if locking fails.
int Ledger::lock_free_slot() const noexcept {
  for (int slot = 0;; ++slot) {
    if (slot == slot_ || joins_.contains(slot)) continue;
    if (set_lock(file_, F_OFD_SETLK, row_lock(slot), F_WRLCK)) return slot;
    if (errno != EAGAIN && errno != EACCES) return -1;
  }
}

bool Ledger::write(int slot, const Row& row) const noexcept {
  return pwrite(file_, &row, sizeof(Row), slot * sizeof(Row)) == sizeof(Row);
}

bool Ledger::store(const Row& row) noexcept {
  if (slot_ < 0) slot_ = lock_free_slot();
  if (slot_ < 0 || !write(slot_, row)) return false;
  own_ = row;
  return true;
}

}  // namespace vramgov::dryrun
