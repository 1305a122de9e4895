// Where what a framework has accumulated waits while the next batch runs.
#pragma once

#include "step/room.h"

namespace vramgov {

// Gradients wait on the device while that costs the batch nothing, and otherwise in the lower tier.
class Parking {
 public:
  bool must_leave(Bytes waiting_bytes, const Room& room) const;

  // Whether so many may come back beside what is allocated. If not, the new gradients give way.
  static bool may_return(Bytes returning_bytes, Bytes allocated_bytes, const Room& room);

  // Whether an evaluation's outputs should go to the host. It began with so many allocated.
  static bool outputs_must_leave(Bytes allocated_bytes, Bytes first_bytes, const Room& room);

  // A batch has run, with so many waiting on the device.
  void ran(Bytes peak_bytes, Bytes waiting_bytes) { batch_bytes_ = peak_bytes - waiting_bytes; }

 private:
  Bytes batch_bytes_ = 0;  // the last one's own peak
};

}  // namespace vramgov
