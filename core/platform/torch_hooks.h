// Attaching beneath torch's allocators. Hooks stay for the life of the process, and so must
// whatever they call, from any thread.
#pragma once

#include <cstddef>

#include "base/units.h"

namespace vramgov {

class HostAllocator {
 public:
  virtual ~HostAllocator() = default;
  // Null if the request is refused.
  virtual void* allocate(Bytes size_bytes, Bytes alignment_bytes) noexcept = 0;
  // Also takes blocks that came straight from malloc.
  virtual void deallocate(void* block) noexcept = 0;
};

// Throws Error, with the cause, if torch's CPU tensors cannot be served by `allocator`.
void hook_torch_cpu(HostAllocator& allocator);

}  // namespace vramgov
