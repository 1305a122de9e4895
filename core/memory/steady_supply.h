// Spares a step the reading of a supply that has not changed.
#pragma once

#include <cstdlib>
#include <optional>

#include "base/readings.h"

namespace vramgov {

// A background reading may be torn, so it only vouches for one from between steps. Times are in
// seconds. Not thread-safe.
class SteadySupply {
 public:
  std::optional<Supply> get(double now) const { return now < holds_until_ ? last_ : std::nullopt; }

  void note_fresh(const Supply& supply) {
    last_ = supply;
    holds_until_ = 0;
  }

  void note_background(const Supply& supply, double now) {
    const auto is_near = [](Bytes first, Bytes second) {
      return std::abs(first - second) <= 4 * kMiB;
    };
    if (last_ && is_near(supply.now_bytes, last_->now_bytes) &&
        is_near(supply.alone_bytes, last_->alone_bytes)) {
      holds_until_ = now + kHoldsSeconds;
    } else {
      last_.reset();
    }
  }

 private:
  static constexpr double kHoldsSeconds = 0.020;

  std::optional<Supply> last_;
  double holds_until_ = 0;
};

}  // namespace vramgov
