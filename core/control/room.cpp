#include "control/room.h"

#include <algorithm>

namespace vramgov {

Bytes RoomGauge::cap(Bytes budget_bytes) const {
  if (budget_bytes == kUnlimited) return kUnlimited;
  return std::max<Bytes>(budget_bytes - overhead_bytes_, 0);
}

Room RoomGauge::read(const Supply& supply, Bytes budget_bytes, bool new_step) {
  const Bytes keep_free = keep_free_bytes_.value_or(supply.keep_free_bytes);
  overhead_bytes_ = supply.overhead_bytes;
  const Bytes cap_bytes = cap(budget_bytes);
  const auto limit = [&](Bytes bytes) {
    return std::clamp<Bytes>(bytes - keep_free, 0, cap_bytes);
  };

  if (new_step || lows_.empty()) lows_.push_front(supply.low_bytes);
  lows_.front() = std::min(lows_.front(), supply.low_bytes);
  if (lows_.size() > kLongestPatience) lows_.pop_back();
  const auto recent = std::min<std::ptrdiff_t>(patience_, std::ssize(lows_));
  const Bytes calm = *std::min_element(lows_.begin(), lows_.begin() + recent);
  if (new_step) adapt_patience(calm - keep_free);

  return {.calm_bytes = limit(calm),
          .low_bytes = limit(supply.low_bytes),
          .now_bytes = limit(supply.now_bytes),
          .ceiling_bytes = limit(std::max(supply.alone_bytes, supply.now_bytes)),
          .cap_bytes = cap_bytes,
          .overhead_bytes = supply.overhead_bytes,
          .keep_free_bytes = keep_free};
}

void RoomGauge::adapt_patience(Bytes calm_bytes) {
  // Free memory is never still: only a change of a tenth counts as one.
  const Bytes notable = std::max(calm_bytes, last_calm_bytes_) / 10;
  const bool first = last_calm_bytes_ == 0;
  steps_since_rise_ = std::min(steps_since_rise_ + 1, 4 * kLongestPatience);
  if (calm_bytes < last_calm_bytes_ - notable) {
    if (steps_since_rise_ <= 2) patience_ = std::min(2 * patience_ + 1, kLongestPatience);
    if (steps_since_rise_ > kLongestPatience) patience_ = std::max(patience_ / 2, 1);
  } else if (calm_bytes > last_calm_bytes_ + notable && !first) {
    steps_since_rise_ = 0;
  }
  last_calm_bytes_ = calm_bytes;
}

}  // namespace vramgov
