// The ledger and the limit of one CUDA device.
#pragma once

#include <cstdint>
#include <vector>

#include "base/readings.h"
#include "memory/range_map.h"
#include "platform/process.h"
#include "platform/torch_hooks.h"

namespace vramgov {

// Memory that torch's allocator has reserved.
struct Segment {
  Address start = 0;
  Bytes size_bytes = 0;
  bool expandable = false;
};

// The limit applies to reserved bytes. Thread-safe.
class CardLedger final : public CardAccount {
 public:
  // Starts afresh from what torch holds.
  void seed(const std::vector<Segment>& segments, Bytes allocated_bytes);

  bool charge(Bytes size_bytes) noexcept override;
  void place(Address start, Bytes size_bytes) noexcept override;
  void cancel(Bytes size_bytes) noexcept override;
  bool holds(Address address) noexcept override;
  void credit(Address start, Bytes size_bytes) noexcept override;
  void note_allocated(Bytes allocated_bytes) noexcept override;
  void note_out_of_memory(Bytes size_bytes) noexcept override;

  Usage usage();
  void restart_peak();
  // Returns whether torch's cache should be emptied to get under the limit.
  bool set_limit(Bytes limit_bytes);
  void note_cache_emptied();

 private:
  Bytes reserved_bytes() const { return placed_.total_bytes() + unplaced_bytes_; }

  RangeMap placed_;
  Bytes unplaced_bytes_ = 0;
  Bytes allocated_bytes_ = 0;
  Bytes peak_bytes_ = 0;
  Bytes limit_bytes_ = kUnlimited;
  Bytes refused_bytes_ = 0;
  bool last_charge_refused_ = false;
  std::uint64_t releases_ = 0;
  Usage emptied_;  // just after the cache was last emptied
  ForkSafeMutex mutex_;
};

}  // namespace vramgov
