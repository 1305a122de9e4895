#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <set>
#include <span>
#include <vector>

#include "dryrun/books/pinned_memory.h"
#include "dryrun/books/range_index.h"
#include "dryrun/books/vector_clock.h"

namespace vramgov::dryrun {

// The copies to and from pinned memory that no wait has covered. The destination of a write holds
// poison until it completes. A race is counted and printed on stderr.
class PendingCopies {
 public:
  static constexpr std::byte kPoison{0xff};
  // So much of a copy's host memory is watched for changes.
  static constexpr std::size_t kWatchedBytes = 4096;
  // Beyond this the oldest copies complete by themselves, as they would on a card.
  static constexpr std::size_t kMaxPayloadBytes = 128 * kMiB;

  explicit PendingCopies(const PinnedMemory& pinned) : pinned_(pinned) {}

  // `before` is the stream's clock. The payload may be only the start of the range.
  void add_write(Timestamp time, const VectorClock& before, Address start, std::size_t bytes,
                 std::vector<std::byte> payload);
  void add_read(Timestamp time, const VectorClock& before, Address start, std::size_t bytes);
  // Host memory as a stream with that clock sees it.
  std::vector<std::byte> read(const VectorClock& before, Address start, std::size_t bytes) const;

  void complete(const VectorClock& awaited);
  void complete_all();

  // Whether the host races with a copy if it uses the range now.
  bool check_host_access(Address start, std::size_t bytes, bool writes);
  // Writes host memory, or the payloads that are on their way to it.
  void deliver(Address start, std::span<const std::byte> values);
  // Looks for changes first, since a copy may never be awaited.
  std::int64_t races();

 private:
  struct Copy {
    Timestamp time;
    Address start = 0;
    std::size_t bytes = 0;
    std::size_t poisoned_bytes = 0;  // 0 for a read
    std::vector<std::byte> payload;
    std::size_t checksum = 0;
    bool raced = false;

    bool writes() const { return poisoned_bytes > 0; }
  };

  void add(Copy copy, const VectorClock& before);
  Copy remove(std::uint64_t number);
  void complete(std::uint64_t number);
  template <class Write>
  void write_host(Address start, std::size_t bytes, const Write& write);
  bool is_mapped(const Copy& copy) const;
  // False if the host has changed or unmapped the copy's memory.
  bool check_unchanged(Copy& copy);
  void report(const char* what, const Copy& copy);

  const PinnedMemory& pinned_;
  std::map<std::uint64_t, Copy> copies_;  // by number
  std::set<Timestamp> by_stream_;
  RangeIndex by_address_;
  std::size_t payload_bytes_ = 0;
  std::int64_t races_ = 0;
};

}  // namespace vramgov::dryrun
