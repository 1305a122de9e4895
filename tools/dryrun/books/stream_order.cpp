#include "dryrun/books/stream_order.h"

#include <unistd.h>

#include "dryrun/books/status.h"

namespace vramgov::dryrun {
namespace {

// cudaStreamLegacy, which 0 stands for too, and cudaStreamPerThread.
constexpr std::uintptr_t kLegacyHandle = 1;
constexpr std::uintptr_t kPerThreadHandle = 2;
// No handle has this bit.
constexpr StreamId kDefaultStream = StreamId{1} << 63;

StreamId default_stream(int ordinal, StreamId thread = 0) {
  return kDefaultStream | (thread * kMaxDevices + ordinal);
}

}  // namespace

void StreamOrder::create_stream(StreamId stream, int ordinal, bool blocking, int priority) {
  streams_.try_emplace(stream, Stream{ordinal, priority, {}});
  if (blocking) blocking_.insert(stream);
}

void StreamOrder::destroy_stream(StreamId stream) {
  const Stream& destroyed = find(stream);
  destroyed_[destroyed.ordinal].join(destroyed.clock);
  if (blocking_.erase(stream) == 1) {
    find(resolve(kLegacyHandle, destroyed.ordinal)).clock.join(destroyed.clock);
  }
  streams_.erase(stream);
}

StreamId StreamOrder::resolve(std::uintptr_t handle, int ordinal) {
  if (handle > kPerThreadHandle) {
    find(handle);
    return handle;
  }
  const bool per_thread = handle == kPerThreadHandle;
  const StreamId stream = default_stream(ordinal, per_thread ? gettid() : 0);
  create_stream(stream, ordinal, per_thread, 0);
  return stream;
}

void StreamOrder::destroy_event(EventId event) {
  require(events_.erase(event) == 1, kInvalidHandle);
}

VectorClock& StreamOrder::enqueue(StreamId stream) {
  Stream& queue = find(stream);
  if (stream == default_stream(queue.ordinal)) {
    for (const StreamId id : blocking_) {
      if (const Stream& other = find(id); other.ordinal == queue.ordinal) {
        queue.clock.join(other.clock);
      }
    }
  } else if (blocking_.contains(stream)) {
    queue.clock.join(find(resolve(kLegacyHandle, queue.ordinal)).clock);
  }
  return queue.clock;
}

Timestamp StreamOrder::stamp(StreamId stream) {
  const Timestamp now{stream, ++last_number_};
  find(stream).clock.advance(now);
  return now;
}

VectorClock& StreamOrder::event_clock(EventId event) {
  const auto at = events_.find(event);
  require(at != events_.end(), kInvalidHandle);
  return at->second;
}

VectorClock StreamOrder::device_clock(int ordinal) const {
  VectorClock clock = destroyed_[ordinal];
  for (const auto& [id, stream] : streams_) {
    if (stream.ordinal == ordinal) clock.join(stream.clock);
  }
  return clock;
}

StreamOrder::Stream& StreamOrder::find(StreamId stream) {
  const auto at = streams_.find(stream);
  require(at != streams_.end(), kInvalidHandle);
  return at->second;
}

}  // namespace vramgov::dryrun
