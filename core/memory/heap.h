// What the CPU's heap and a card's have in common.
#pragma once

#include <atomic>
#include <functional>
#include <string>
#include <utility>
#include <vector>

#include "base/units.h"
#include "memory/limit_notice.h"
#include "memory/tally.h"
#include "os/address.h"
#include "os/descriptor.h"

namespace vramgov {

// What a user allows one process on one device. Spill is memory in the tier beneath the device.
struct Allowance {
  Bytes budget_bytes = kUnlimited;
  Bytes spill_bytes = 0;
  std::string spill_folder = {};  // on the CPU; empty for the usual ones
};

// Spill that a governor allows for a while, for requests that would otherwise be refused. Nothing
// is claimed for it beforehand, and it changes nothing for a request that can be met without it.
struct Overflow {
  Bytes spill_bytes = 0;  // in all, with the allowance's
  std::string spill_folder = {};
};

// A part of a reservation on its way to another process. RAM travels without descriptors: the
// receiver commits as much before the sender lets go.
struct Parcel {
  std::vector<Bytes> sizes_bytes;
  std::vector<Descriptor> descriptors;
};

// Thread-safe.
class Heap {
 public:
  virtual ~Heap() = default;

  // What is allocated stays where it is. Throws Error if the lower tier cannot be prepared.
  virtual void set_allowance(const Allowance& allowance) = 0;
  // A governor's, on what is on the device. See `LimitStack`.
  virtual void set_limit(Bytes limit_bytes) = 0;
  // What has spilled stays where it is when the overflow ends.
  virtual void set_overflow(const Overflow& overflow) = 0;
  // The allowance's spill, or what has spilled if that is more.
  virtual Bytes committed_spill_bytes() = 0;
  // Whether any of the range lies in a block that reaches into the lower tier.
  virtual bool is_spilled(Address start, Bytes size_bytes) = 0;

  // A reservation is memory that stays ours while no tensor is on it.
  virtual Bytes reservation_bytes() = 0;
  // False, with nothing changed, if the memory is not there. Where it shrinks, what is in use goes
  // back once it is freed. Throws Error if this device can have no reservation.
  virtual bool resize_reservation(Bytes size_bytes) = 0;

  // Passes up to `most_bytes` of unused reservation to `deliver`, and lets go of them unless that
  // throws. Returns the bytes; with none left, 0 and no call.
  virtual Bytes hand_over(Bytes most_bytes, const std::function<void(const Parcel&)>& deliver) = 0;
  virtual void take_over(const Parcel& parcel) = 0;
  // From now on, a card's pages stay alive here after they are handed over.
  void only_lend() { lends_ = true; }
  // Adds what was lent to the reservation again. Its borrowers must be gone.
  virtual void take_back() = 0;

  // Call these three before any other thread uses the heap. `action` must not throw.
  void report_to(Tally& tally) { tally_ = &tally; }
  void show_on(Gauge& gauge) { gauge_ = &gauge; }
  void at_first_use(std::function<void()> action) {
    first_use_ = std::move(action);
    unused_ = true;
  }

  // As a budget counts it. Under `vramgov run` these are the most of any of the job's processes.
  Bytes most_on_device_bytes() { return tally().on_device.get(); }
  Bytes most_spilled_bytes() { return tally().spilled.get(); }

  LimitNotice& limit_notice() { return limit_notice_; }

  // The heap must not be locked.
  void note_use() {
    if (unused_.load(std::memory_order_relaxed) && unused_.exchange(false)) first_use_();
  }

 protected:
  Tally& tally() { return *tally_; }
  bool lends() const { return lends_; }
  Gauge& gauge() { return *gauge_; }
  void forget_first_use() { unused_ = false; }
  void forget_gauge() { gauge_ = &own_gauge_; }

 private:
  LimitNotice limit_notice_;
  Tally own_tally_{};
  std::atomic<Tally*> tally_ = &own_tally_;
  Gauge own_gauge_{};
  std::atomic<Gauge*> gauge_ = &own_gauge_;
  std::function<void()> first_use_;
  std::atomic<bool> lends_ = false;
  std::atomic<bool> unused_ = false;
};

}  // namespace vramgov
