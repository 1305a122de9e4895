// The records of one device over a whole job.
#pragma once

#include <algorithm>
#include <atomic>

#include "base/units.h"

namespace vramgov {

// The largest value that it has seen.
class Record {
 public:
  void raise_to(Bytes bytes) noexcept {
    Bytes seen = get();
    while (bytes > seen && !bytes_.compare_exchange_weak(seen, bytes)) {
    }
  }
  Bytes take() noexcept { return bytes_.exchange(0); }
  Bytes get() const noexcept { return bytes_.load(std::memory_order_relaxed); }

 private:
  std::atomic<Bytes> bytes_;
};

// A figure that one process shows and another looks at now and then, without missing a spike.
class Level {
 public:
  void show(Bytes bytes) noexcept {
    now_.store(bytes, std::memory_order_relaxed);
    peak_.raise_to(bytes);
  }
  // Since the last call.
  Bytes take_peak() noexcept { return std::max(peak_.take(), now_.load()); }

 private:
  std::atomic<Bytes> now_;
  Record peak_;
};

// What one process has at present.
struct Gauge {
  void show(Bytes on_device_bytes, Bytes spilled_bytes) noexcept {
    on_device.show(on_device_bytes);
    spilled.show(spilled_bytes);
  }

  Level on_device;  // as a budget counts it
  Level spilled;
};

// Several processes may share one, since it has no lock and starts as zeros.
struct Tally {
  void note_refusal(Bytes size_bytes) noexcept {
    ++refusals;
    largest_refusal.raise_to(size_bytes);
  }

  Record on_device;  // as a budget counts it
  Record spilled;
  Record reservation;
  Record overhead;
  Record uncounted;  // tensors from an allocator that we are not beneath
  Record largest_refusal;
  std::atomic<std::int64_t> refusals;
};

}  // namespace vramgov
