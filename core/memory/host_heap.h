// The ledger and the limit of CPU tensors.
#pragma once

#include <cstdint>

#include "base/readings.h"
#include "memory/arena.h"
#include "memory/range_map.h"
#include "platform/process.h"
#include "platform/torch_hooks.h"

namespace vramgov {

// The limit applies to allocated bytes, exactly as they were asked for, so that what is refused
// never depends on where blocks happen to lie. Reserved bytes follow it by trimming the arena.
//
// Thread-safe. In a forked child it is closed and has no limit.
class HostHeap final : public HostAllocator {
 public:
  static constexpr Bytes kSmallestArenaBlockBytes = 64 * kKiB;

  explicit HostHeap(Bytes arena_bytes);

  void* allocate(Bytes size_bytes, Bytes alignment_bytes) noexcept override;
  void deallocate(void* block) noexcept override;

  // Counts the part of the range that is not yet counted, whatever the limit. Returns a ticket for
  // `disown`, or 0 if nothing was new. `deallocate` credits it too; the first of the two counts.
  std::uint64_t adopt(Address start, Bytes size_bytes);
  void disown(Address start, Bytes size_bytes, std::uint64_t ticket);
  bool counts(Address address);

  // Counted. While it is closed, malloc serves every request and nothing is cached.
  void open();
  void close();

  Usage usage();
  Bytes resident_bytes();
  void restart_peak();
  void set_limit(Bytes limit_bytes);
  void release_cache();
  // Gives back cached pages to make up for a shortage of RAM, unless the arena has served a request
  // since the previous call.
  void release_if_idle(Bytes short_bytes);

 private:
  void* take_block(Bytes size_bytes, Bytes alignment_bytes);
  Bytes allocated_bytes() const { return arena_block_bytes_ + outside_.total_bytes(); }
  Bytes reserved_bytes() const { return arena_.reserved_bytes() + outside_.total_bytes(); }
  Bytes slack_bytes() const;
  void settle() noexcept;
  void trim(Bytes wanted_bytes) noexcept;
  void restart_in_child() noexcept;

  Arena arena_;
  RangeMap outside_;  // malloc's blocks and adopted ones
  const Bytes largest_arena_block_bytes_;
  Bytes arena_block_bytes_ = 0;
  Bytes limit_bytes_ = kUnlimited;
  Bytes peak_bytes_ = 0;
  Bytes refused_bytes_ = 0;
  std::uint64_t releases_ = 0;
  std::uint64_t last_ticket_ = 0;
  int opens_ = 0;
  bool idle_ = true;
  ForkSafeMutex mutex_;
};

}  // namespace vramgov
