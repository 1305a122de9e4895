// Exponential back-off, counted in steps or in any other ticks.
#pragma once

#include <algorithm>

namespace vramgov {

// Each pause is twice as long as the one before, up to `longest_ticks`. Not thread-safe.
class Backoff {
 public:
  constexpr Backoff(int shortest_ticks, int longest_ticks)
      : shortest_ticks_(shortest_ticks),
        longest_ticks_(longest_ticks),
        next_ticks_(shortest_ticks) {}

  // Whether the pause, if there was one, is over.
  constexpr bool is_ready() const { return ticks_left_ == 0; }
  constexpr void tick() { ticks_left_ = std::max(ticks_left_ - 1, 0); }

  // Starts the next pause, and returns its length. A first pause of 0 is followed by one of 1.
  constexpr int pause() {
    ticks_left_ = last_ticks_ = next_ticks_;
    next_ticks_ = std::min(std::max(2 * next_ticks_, 1), longest_ticks_);
    return ticks_left_;
  }
  // Starts the last pause again, no longer than it was.
  constexpr void repeat_pause() { ticks_left_ = last_ticks_; }
  // Ends the pause. The next one is the shortest again.
  constexpr void reset() { *this = {shortest_ticks_, longest_ticks_}; }

 private:
  int shortest_ticks_;
  int longest_ticks_;
  int next_ticks_;
  int last_ticks_ = 0;
  int ticks_left_ = 0;
};

}  // namespace vramgov
