#pragma once

#include <vector>

#include "step/work.h"

namespace vramgov {

// Remembers shapes that ran out of memory, so that they are not tried at every step.
//
// The cause may have passed, so they are forgiven after a while. If the next try fails too, all of
// them count again, for twice as long.
class Setbacks {
 public:
  // `shape` needs more than `room_bytes`.
  void add(const Shape& shape, Bytes room_bytes);
  void succeeded(const Shape& shape);
  void next_step();

  bool remembers(const Shape& shape, Bytes room_bytes) const;
  bool forgiven() const { return steps_left_ == 0; }

 private:
  static constexpr int kShortestHold = 6;
  static constexpr int kLongestHold = 1024;

  struct Setback {
    Shape shape;
    Bytes room_bytes;
  };

  std::vector<Setback> setbacks_;
  int hold_steps_ = kShortestHold;
  int steps_left_ = 0;
};

}  // namespace vramgov
