#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <map>
#include <set>

#include "dryrun/books/card.h"
#include "dryrun/books/vector_clock.h"

namespace vramgov::dryrun {

using EventId = std::uintptr_t;

// What a stream or an event has reached: the copies that happen before it, and the simulated time.
struct Progress {
  VectorClock copies;
  double seconds = 0;

  void join(const Progress& other) {
    copies.join(other.copies);
    seconds = std::max(seconds, other.seconds);
  }
};

// One process's streams and events, and what happens before each. Methods throw Failure.
class StreamOrder {
 public:
  // A blocking stream and its device's legacy default stream wait for each other.
  void create_stream(StreamId stream, int ordinal, bool blocking, int priority);
  void destroy_stream(StreamId stream);
  // The stream that a handle names while that device is current.
  StreamId resolve(std::uintptr_t handle, int ordinal);
  int priority(StreamId stream) { return find(stream).priority; }
  int ordinal(StreamId stream) { return find(stream).ordinal; }

  void create_event(EventId event) { events_[event] = {}; }
  void destroy_event(EventId event);
  void record(EventId event, StreamId stream, double now_seconds);
  void wait_event(StreamId stream, EventId event) { enqueue(stream).join(event_progress(event)); }

  // Queues an operation, and returns what happens before it.
  Progress& enqueue(StreamId stream);
  // Numbers the operation that was queued last.
  Timestamp stamp(StreamId stream);

  Progress& event_progress(EventId event);
  Progress device_progress(int ordinal) const;

 private:
  struct Stream {
    int ordinal = 0;
    int priority = 0;
    Progress progress;
  };

  Stream& find(StreamId stream);

  std::map<StreamId, Stream> streams_;
  std::set<StreamId> blocking_;
  std::map<EventId, Progress> events_;
  // The work of a destroyed stream goes on.
  std::array<Progress, kMaxDevices> destroyed_;
  std::uint64_t last_number_ = 0;
};

}  // namespace vramgov::dryrun
