#include <algorithm>
#include <atomic>
#include <cerrno>

#include "base/error.h"
#include "os/library.h"
#include "torch_abi/torch_hooks.h"

namespace vramgov {
namespace {

std::atomic<HostAllocator*> host_allocator;

int hooked_posix_memalign(void** block, std::size_t alignment, std::size_t size) {
  if (size >= static_cast<std::size_t>(kUnlimited)) return ENOMEM;
  *block = host_allocator.load()->allocate(std::max<Bytes>(size, 1), alignment);
  return *block != nullptr ? 0 : ENOMEM;
}

void hooked_host_free(void* block) {
  if (block != nullptr) host_allocator.load()->deallocate(block);
}

}  // namespace

void hook_torch_cpu(HostAllocator& allocator) {
  const auto c10 = Library::already_loaded("libc10.so");
  if (!c10) throw Error("torch's libc10.so is not loaded");
  if (c10->imported<void()>("posix_memalign") == nullptr) {
    throw Error("this build of torch has an allocator of its own, such as mimalloc");
  }
  host_allocator = &allocator;
  // In this order, no block of ours can reach the real free().
  c10->rebind("free", hooked_host_free);
  c10->rebind("posix_memalign", hooked_posix_memalign);
}

}  // namespace vramgov
