#pragma once

#include <cstddef>

#include "dryrun/books/clock.h"
#include "dryrun/books/device_memory.h"
#include "dryrun/books/managed_memory.h"
#include "dryrun/books/pending_copies.h"
#include "dryrun/books/pinned_memory.h"
#include "dryrun/books/stream_order.h"

namespace vramgov::dryrun {

// Queues copies and fills, which are as late as CUDA allows: what goes to pinned memory arrives
// only when a wait covers it. The device's side takes effect at once. Methods throw Failure.
class CopyEngine {
 public:
  CopyEngine(DeviceMemory& memory, const PinnedMemory& pinned, const ManagedMemory& managed,
             StreamOrder& streams, Clock& clock)
      : memory_(memory),
        pinned_(pinned),
        managed_(managed),
        streams_(streams),
        clock_(clock),
        pending_(pinned) {}

  // No device is another's peer, so virtual memory passes between devices only by the second.
  void copy_async(StreamId stream, Address to, Address from, std::size_t bytes);
  void copy_peer_async(StreamId stream, Address to, int to_index, Address from, int from_index,
                       std::size_t bytes);
  // As cudaMemcpy, it waits unless both sides are on a device.
  void copy(StreamId stream, Address to, Address from, std::size_t bytes);
  // It arrives at once and covers nothing else.
  void copy_now(StreamId stream, Address to, Address from, std::size_t bytes);
  void fill_async(StreamId stream, Address start, std::byte value, std::size_t bytes);
  // As cudaMemset, it waits only if it fills pinned memory.
  void fill(StreamId stream, Address start, std::byte value, std::size_t bytes);

  void wait_for_stream(StreamId stream) { clock_.wait_until(complete(streams_.enqueue(stream))); }
  void wait_for_event(EventId event) {
    clock_.wait_until(complete(streams_.event_progress(event)));
  }
  void wait_for_device(int ordinal);
  // Completes the copies, as a query does, and returns the time. The host's own stays as it is.
  double complete(Progress& progress);

  PendingCopies& pending() { return pending_; }

 private:
  void enqueue_copy(StreamId stream, Address to, Address from, std::size_t bytes);
  void charge(StreamId stream, Address to, Address from, std::size_t bytes);

  DeviceMemory& memory_;
  const PinnedMemory& pinned_;
  const ManagedMemory& managed_;
  StreamOrder& streams_;
  Clock& clock_;
  PendingCopies pending_;
};

}  // namespace vramgov::dryrun
