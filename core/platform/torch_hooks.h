// Attaching beneath torch's allocators. Hooks stay for the life of the process, and so must
// whatever they call, from any thread.
#pragma once

#include "base/units.h"
#include "platform/address.h"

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

// Told what torch's caching allocator takes from one CUDA device, under that allocator's lock.
class CardAccount {
 public:
  virtual ~CardAccount() = default;
  // Charges the bytes, unless they are refused. Either `place` or `cancel` follows a charge.
  virtual bool charge(Bytes size_bytes) noexcept = 0;
  virtual void place(Address start, Bytes size_bytes) noexcept = 0;
  virtual void cancel(Bytes size_bytes) noexcept = 0;
  virtual bool holds(Address address) noexcept = 0;
  // Credits whatever was placed with its start in the range.
  virtual void credit(Address start, Bytes size_bytes) noexcept = 0;

  virtual void note_allocated(Bytes allocated_bytes) noexcept = 0;
  // torch has given up on a request of this size.
  virtual void note_out_of_memory(Bytes size_bytes) noexcept = 0;
};

// Throws Error, with the cause, if it cannot attach to torch's CUDA allocator.
void hook_torch_cuda(int device, CardAccount& account);
// The hooks pass the device's calls on untouched from now on.
void unhook_torch_cuda(int device);

}  // namespace vramgov
