#include "step/parking.h"

namespace vramgov {
namespace {

// A tenth is left for fragmentation, and for a batch that is larger than the last.
bool fits(Bytes bytes, Bytes room_bytes) { return bytes <= room_bytes - room_bytes / 10; }

}  // namespace

bool Parking::must_leave(Bytes waiting_bytes, const Room& room) const {
  return waiting_bytes > 0 && !fits(batch_bytes_ + waiting_bytes, room.calm_bytes);
}

bool Parking::may_return(Bytes returning_bytes, Bytes allocated_bytes, const Room& room) {
  return fits(allocated_bytes + returning_bytes, room.on_device_bytes());
}

// Appending copies them, so they take twice as much. The other half is for the batches.
bool Parking::outputs_must_leave(Bytes allocated_bytes, Bytes first_bytes, const Room& room) {
  return allocated_bytes - first_bytes > (room.calm_bytes - first_bytes) / 4;
}

}  // namespace vramgov
