#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <set>

#include "dryrun/books/card.h"
#include "dryrun/books/vector_clock.h"

namespace vramgov::dryrun {

using EventId = std::uintptr_t;

// One process's streams and events, and which copies happen before each. Methods throw Failure.
class StreamOrder {
 public:
  // A blocking stream and its device's legacy default stream wait for each other.
  void create_stream(StreamId stream, int ordinal, bool blocking, int priority);
  void destroy_stream(StreamId stream);
  // The stream that a handle names while that device is current.
  StreamId resolve(std::uintptr_t handle, int ordinal);
  int priority(StreamId stream) { return find(stream).priority; }

  void create_event(EventId event) { events_[event] = {}; }
  void destroy_event(EventId event);
  void record(EventId event, StreamId stream) { event_clock(event) = enqueue(stream); }
  void wait_event(StreamId stream, EventId event) { enqueue(stream).join(event_clock(event)); }

  // Queues an operation, and returns what happens before it.
  VectorClock& enqueue(StreamId stream);
  // Numbers the operation that was queued last.
  Timestamp stamp(StreamId stream);

  VectorClock& event_clock(EventId event);
  VectorClock device_clock(int ordinal) const;

 private:
  struct Stream {
    int ordinal = 0;
    int priority = 0;
    VectorClock clock;
  };

  Stream& find(StreamId stream);

  std::map<StreamId, Stream> streams_;
  std::set<StreamId> blocking_;
  std::map<EventId, VectorClock> events_;
  // The work of a destroyed stream goes on.
  std::array<VectorClock, kMaxDevices> destroyed_;
  std::uint64_t last_number_ = 0;
};

}  // namespace vramgov::dryrun
