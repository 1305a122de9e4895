// When to move what has spilled back to the device.
#pragma once

#include "base/units.h"

namespace vramgov {

// Moving waits for the device and empties its cache. So it follows a surprise at once, but comes
// ever more rarely while every step spills, until there is more room.
class Homing {
 public:
  static constexpr int kLongestPause = 256;

  // Call it after each step, with the most that the step had in the lower tier.
  bool is_due(Bytes spilled_bytes, Bytes room_bytes);

 private:
  int pause_steps_ = 0;
  int steps_left_ = 0;
  Bytes room_bytes_ = 0;  // at the last move
};

}  // namespace vramgov
