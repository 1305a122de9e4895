#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "dryrun/books/card.h"

namespace vramgov::dryrun {

// One process's view of the file in which all users of a card record what they hold.
//
// A row counts only while its owner holds a lock on it, and a further lock guards the whole file.
// The kernel drops both when a process dies, so nobody has to clean up after one. The locks belong
// to the open file: a forked child must destroy its copy of the object, which leaves the parent's
// row alone. Memory that was exported has a row of its own, which all who refer to it lock, open
// descriptors included. Not thread-safe; separate objects are.
class Ledger {
 public:
  // The index under which pinned host memory is kept, as if on one more device.
  static constexpr int kHost = kMaxDevices;

  struct Holder {
    int pid;
    Bytes bytes;
  };

  struct Share {
    int slot;
    int index;
    Bytes bytes;
  };

  // Throws Failure if the file cannot be opened.
  Ledger(const std::string& path, Bytes capacity_bytes, Bytes pinned_limit_bytes = kUnlimited);
  ~Ledger();
  Ledger(const Ledger&) = delete;
  Ledger& operator=(const Ledger&) = delete;

  // False, with nothing taken, if the device has too little left.
  bool take(int index, Bytes bytes);
  void give(int index, Bytes bytes) noexcept;
  // A process with a context is a holder even when it holds no bytes.
  void set_context(int index, bool present);

  // Moves bytes that were taken to a row of their own. `share` and `join` each need a `leave`.
  Share share(int index, Bytes bytes);
  // A new descriptor, which keeps the row alive and which any process may `join`.
  int descriptor_of(const Share& share) const;
  Share join(int descriptor);
  void leave(const Share& share) noexcept;

  // For this process alone; what the card reports stays as it was.
  void set_capacity(Bytes capacity_bytes) { capacity_bytes_ = capacity_bytes; }

  Bytes used_bytes(int index) const;
  std::vector<Holder> holders(int index) const;
  // Of this process alone.
  Bytes own_pinned_bytes() const { return own_.bytes[kHost]; }
  Bytes peak_pinned_bytes() const { return peak_pinned_bytes_; }

 private:
  struct Row {
    std::int32_t pid = 0;
    std::array<bool, kHost + 1> has_context{};
    std::array<Bytes, kHost + 1> bytes{};
  };

  std::vector<Row> live_rows() const;
  int lock_free_slot() const noexcept;
  bool write(int slot, const Row& row) const noexcept;
  bool store(const Row& row) noexcept;

  int file_;
  Bytes capacity_bytes_;
  Bytes pinned_limit_bytes_;
  Bytes peak_pinned_bytes_ = 0;
  int slot_ = -1;
  Row own_;
  std::map<int, int> joins_;  // by slot
};

}  // namespace vramgov::dryrun
