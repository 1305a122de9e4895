#include "memory/card_ledger.h"

#include <algorithm>
#include <new>
#include <utility>

#include "cuda/card_driver.h"

namespace vramgov {

void CardLedger::seed(const std::vector<Segment>& segments, Bytes allocated_bytes) {
  RangeMap placed;
  for (const Segment& segment : segments) {
    const Bytes step_bytes = segment.expandable ? kCardGrainBytes : segment.size_bytes;
    for (Bytes done = 0; done < segment.size_bytes; done += step_bytes) {
      placed.replace(segment.start + done, std::min(step_bytes, segment.size_bytes - done));
    }
  }
  const std::lock_guard guard(mutex_);
  placed_ = std::move(placed);
  recount();
  allocated_bytes_ = allocated_bytes;
  peak_.take();
}

void CardLedger::charge(Bytes size_bytes) noexcept {
  const std::lock_guard guard(mutex_);
  unplaced_bytes_ += size_bytes;
  charged_bytes_ += size_bytes;
  recount();
}

void CardLedger::place(Address start, Bytes size_bytes) noexcept {
  const std::lock_guard guard(mutex_);
  try {
    placed_.replace(start, size_bytes);
  } catch (const std::bad_alloc&) {
    return;  // it stays charged for good, which keeps the limit
  }
  unplaced_bytes_ -= size_bytes;
  recount();
}

void CardLedger::cancel(Bytes size_bytes) noexcept {
  const std::lock_guard guard(mutex_);
  unplaced_bytes_ -= size_bytes;
  recount();
}

bool CardLedger::holds(Address address) noexcept {
  const std::lock_guard guard(mutex_);
  return placed_.contains(address);
}

void CardLedger::credit(Address start, Bytes size_bytes, Bytes kept_bytes) noexcept {
  const std::lock_guard guard(mutex_);
  if (placed_.remove_tagged(start, size_bytes, 0) > 0) ++releases_;
  unplaced_bytes_ += kept_bytes;
  recount();
}

void CardLedger::serve(Bytes on_card_bytes, Bytes spilled_bytes) noexcept {
  const std::lock_guard guard(mutex_);
  served_bytes_ += on_card_bytes;
  spilled_bytes_ += spilled_bytes;
  recount();
  peak_spilled_bytes_ = std::max(peak_spilled_bytes_, spilled_bytes_);
  if (on_card_bytes + spilled_bytes < 0) ++releases_;
}

void CardLedger::note_verdict(bool by_limit, Bytes size_bytes) noexcept {
  const std::lock_guard guard(mutex_);
  last_charge_refused_ = by_limit;
  if (by_limit) refused_bytes_ = allocated_bytes_ + unplaced_bytes_ + size_bytes;
}

Bytes CardLedger::note_allocated(Bytes allocated_bytes) noexcept {
  const Bytes before_bytes = allocated_bytes_.load(std::memory_order_relaxed);
  if (allocated_bytes < before_bytes) peak_.raise_to(before_bytes);
  allocated_bytes_.store(allocated_bytes, std::memory_order_release);
  return reserved_bytes();
}

// An expandable segment grows page by page, so only now is the whole request known.
void CardLedger::note_out_of_memory(Bytes size_bytes) noexcept {
  const std::lock_guard guard(mutex_);
  if (last_charge_refused_) refused_bytes_ = allocated_bytes_ + std::min(size_bytes, kUnlimited);
}

CardLedger::Books CardLedger::books() {
  const std::lock_guard guard(mutex_);
  const Bytes allocated_bytes = allocated_bytes_;
  return {{allocated_bytes, reserved_bytes(), std::max(peak_.get(), allocated_bytes),
           refused_bytes_, releases_, spilled_bytes_, peak_spilled_bytes_},
          direct_bytes(),
          limit_bytes_};
}

void CardLedger::restart_peak() {
  const std::lock_guard guard(mutex_);
  peak_.take();
  peak_spilled_bytes_ = spilled_bytes_;
  refused_bytes_ = 0;
  last_charge_refused_ = false;
}

bool CardLedger::set_limit(Bytes limit_bytes) {
  const std::lock_guard guard(mutex_);
  limit_bytes_ = std::clamp<Bytes>(limit_bytes, 0, kUnlimited);
  // Emptying waits for the device, so it is not repeated until it can achieve something new.
  const bool unchanged =
      reserved_bytes() == emptied_.reserved_bytes && allocated_bytes_ == emptied_.allocated_bytes;
  return reserved_bytes() - spilled_bytes_ > limit_bytes_ && !unchanged;
}

void CardLedger::note_cache_emptied() {
  const std::lock_guard guard(mutex_);
  emptied_ = {.allocated_bytes = allocated_bytes_, .reserved_bytes = reserved_bytes()};
}

}  // namespace vramgov
