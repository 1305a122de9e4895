// The ledger of one CUDA device.
#pragma once

#include <atomic>
#include <cstdint>
#include <vector>

#include "base/readings.h"
#include "memory/range_map.h"
#include "memory/tally.h"
#include "os/process.h"

namespace vramgov {

// Memory that torch's allocator has reserved.
struct Segment {
  Address start = 0;
  Bytes size_bytes = 0;
  bool expandable = false;
};

// The limit is a governor's, and applies to the reserved bytes that are on the card. `CardHeap`
// keeps to it. Thread-safe, and never waits for the driver.
class CardLedger {
 public:
  struct Books {
    Usage usage;
    Bytes direct_bytes;  // what the driver gave torch itself
    Bytes limit_bytes;
  };

  // Starts afresh from what torch holds, all of which the driver gave it.
  void seed(const std::vector<Segment>& segments, Bytes allocated_bytes);

  // Memory straight from the driver. Either `place` or `cancel` follows a charge.
  void charge(Bytes size_bytes) noexcept;
  void place(Address start, Bytes size_bytes) noexcept;
  void cancel(Bytes size_bytes) noexcept;
  bool holds(Address address) noexcept;
  // Credits whatever was placed with its start in the range. `kept_bytes` of that stay charged.
  void credit(Address start, Bytes size_bytes, Bytes kept_bytes = 0) noexcept;
  // The sum of all charges so far.
  Bytes charged_bytes() const { return charged_bytes_; }

  // Memory from our own pages; negative when it comes back.
  void serve(Bytes on_card_bytes, Bytes spilled_bytes) noexcept;

  // A request has ended; `by_limit` if a limit, not the card, stood in its way.
  void note_verdict(bool by_limit, Bytes size_bytes) noexcept;
  // Returns the reserved bytes. It comes with each of torch's blocks, so it takes no lock.
  Bytes note_allocated(Bytes allocated_bytes) noexcept;
  void note_out_of_memory(Bytes size_bytes) noexcept;

  Books books();
  Usage usage() { return books().usage; }
  void restart_peak();
  // Returns whether torch's cache should be emptied to get under the limit.
  bool set_limit(Bytes limit_bytes);
  void note_cache_emptied();

 private:
  Bytes direct_bytes() const { return placed_.total_bytes() + unplaced_bytes_; }
  Bytes reserved_bytes() const { return reserved_bytes_.load(std::memory_order_relaxed); }
  void recount() { reserved_bytes_ = direct_bytes() + served_bytes_ + spilled_bytes_; }

  RangeMap placed_;
  Bytes unplaced_bytes_ = 0;
  Bytes served_bytes_ = 0;
  Bytes spilled_bytes_ = 0;
  Bytes peak_spilled_bytes_ = 0;
  std::atomic<Bytes> charged_bytes_ = 0;
  std::atomic<Bytes> reserved_bytes_ = 0;
  std::atomic<Bytes> allocated_bytes_ = 0;
  Record peak_;  // but for what is allocated now
  Bytes limit_bytes_ = kUnlimited;
  Bytes refused_bytes_ = 0;
  bool last_charge_refused_ = false;
  std::uint64_t releases_ = 0;
  Usage emptied_;  // just after the cache was last emptied
  ForkSafeMutex mutex_;
};

}  // namespace vramgov
