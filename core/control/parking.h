// Where the gradients that a framework has accumulated wait while the next batch makes its own.
#pragma once

#include "control/room.h"

namespace vramgov {

// They wait on the device while that costs the batch nothing, and otherwise in the lower tier.
class Parking {
 public:
  bool must_leave(Bytes waiting_bytes, const Room& room) const;

  // Whether so many may come back beside what is allocated. If not, the new gradients give way.
  static bool may_return(Bytes returning_bytes, Bytes allocated_bytes, const Room& room);

  // A batch has run, with so many waiting on the device.
  void ran(Bytes peak_bytes, Bytes waiting_bytes) { batch_bytes_ = peak_bytes - waiting_bytes; }

 private:
  Bytes batch_bytes_ = 0;  // the last one's own peak
};

}  // namespace vramgov
