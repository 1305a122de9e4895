// Runs a trace against an allocator again, in more or less memory.
#pragma once

#include <cstdint>
#include <optional>

#include "estimate/trace.h"

namespace vramgov::estimate {

struct Peaks {
  Bytes allocated_bytes = 0;
  Bytes reserved_bytes = 0;
};

// torch's caching allocator, or a model of it.
class Allocator {
 public:
  using Handle = std::uintptr_t;

  virtual ~Allocator() = default;
  // Starts with an empty cache, on a device that has `room_bytes` to give.
  virtual void start(Bytes room_bytes) = 0;
  // Nothing where torch raises its out-of-memory error.
  virtual std::optional<Handle> allocate(Bytes bytes, int stream) = 0;
  virtual void free(Handle handle) = 0;
  virtual void empty_cache() = 0;
  // A fingerprint of the memory's layout.
  virtual std::int64_t fingerprint() = 0;
  // Frees what is left.
  virtual Peaks finish() = 0;
};

// Nothing if the job runs out of memory. A step that can repeat does so until the memory's layout
// does, or for 12 to 100 times by its length: with little room, fragmentation can end a job after
// several steps.
std::optional<Peaks> replay(const Trace& trace, Allocator& allocator, Bytes room_bytes);

// The least memory in which the job runs, as it does in any more. torch gives its cache back
// before it fails, so this is less than what the job reserves with `plenty`.
//
// A job that runs in some memory can fail in more, where blocks are cut differently. So this
// walks down from the top, in at most `strides`, to the first failure.
Bytes least_room_bytes(const Trace& trace, Allocator& allocator, const Peaks& plenty, int strides);

}  // namespace vramgov::estimate
