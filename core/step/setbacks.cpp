#include "step/setbacks.h"

#include <algorithm>

namespace vramgov {

void Setbacks::add(const Shape& shape, Bytes room_bytes) {
  if (setbacks_.empty()) backoff_.reset();
  if (backoff_.is_ready()) {
    backoff_.pause();
  } else {
    backoff_.repeat_pause();
  }
  std::erase_if(setbacks_, [&](const Setback& old) {
    return old.shape.covers(shape) && old.room_bytes <= room_bytes;
  });
  setbacks_.push_back({shape, room_bytes});
}

void Setbacks::succeeded(const Shape& shape) {
  std::erase_if(setbacks_, [&](const Setback& old) { return shape.covers(old.shape); });
}

void Setbacks::next_step() { backoff_.tick(); }

bool Setbacks::remembers(const Shape& shape, Bytes room_bytes) const {
  return std::ranges::any_of(setbacks_, [&](const Setback& old) {
    return shape.covers(old.shape) && room_bytes <= old.room_bytes;
  });
}

}  // namespace vramgov
