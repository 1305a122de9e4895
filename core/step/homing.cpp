#include "step/homing.h"

#include <algorithm>

namespace vramgov {

bool Homing::is_due(Bytes spilled_bytes, Bytes room_bytes) {
  if (spilled_bytes == 0 || room_bytes > room_bytes_ + room_bytes_ / 10)
    pause_steps_ = steps_left_ = 0;
  if (spilled_bytes == 0 || steps_left_-- > 0) return false;
  steps_left_ = pause_steps_ / 2;
  pause_steps_ = std::min(2 * pause_steps_ + 1, 2 * kLongestPause);
  room_bytes_ = room_bytes;
  return true;
}

}  // namespace vramgov
