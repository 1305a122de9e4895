// When to watch a rank's whole batch, which only needs its weight among the ranks'.
#pragma once

#include <algorithm>

namespace vramgov {

// New operators that fail the check leave the weight as it was. Some functions have such ones in
// every step, so each failure pauses the watch for longer.
class Vigil {
 public:
  static constexpr int kLongestPause = 256;

  void begin_step() { steps_left_ = std::max(steps_left_ - 1, 0); }
  bool is_awake() const { return steps_left_ == 0; }
  void pause() {
    steps_left_ = next_steps_;
    next_steps_ = std::min(4 * next_steps_, kLongestPause);
  }

 private:
  int steps_left_ = 0;  // with the present one
  int next_steps_ = 1;
};

}  // namespace vramgov
