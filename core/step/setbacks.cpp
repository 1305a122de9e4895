#include "step/setbacks.h"

#include <algorithm>

namespace vramgov {

void Setbacks::add(const Shape& shape, Bytes room_bytes) {
  if (setbacks_.empty()) {
    hold_steps_ = kShortestHold;
  } else if (steps_left_ == 0) {
    hold_steps_ = std::min(2 * hold_steps_, kLongestHold);
  }
  steps_left_ = hold_steps_;
  std::erase_if(setbacks_, [&](const Setback& old) {
    return old.shape.covers(shape) && old.room_bytes <= room_bytes;
  });
  setbacks_.push_back({shape, room_bytes});
}

void Setbacks::succeeded(const Shape& shape) {
  std::erase_if(setbacks_, [&](const Setback& old) { return shape.covers(old.shape); });
}

void Setbacks::next_step() { steps_left_ = std::max(steps_left_ - 1, 0); }

bool Setbacks::remembers(const Shape& shape, Bytes room_bytes) const {
  return std::ranges::any_of(setbacks_, [&](const Setback& old) {
    return shape.covers(old.shape) && room_bytes <= old.room_bytes;
  });
}

}  // namespace vramgov
