// The CUDA driver: allocating and copying.
#include "dryrun/api/call.h"
#include "dryrun/linking/refusal.h"

namespace vramgov::dryrun {
namespace {

int copy_and_wait(Address to, Address from, std::size_t bytes) {
  return driver_call([&](Process& process) {
    Process::current();
    ++process.synchronisations;
    process.copies().copy(process.stream(0), to, from, bytes);
  });
}

}  // namespace

VRAMGOV_EXPORT int cuMemGetInfo_v2(std::size_t* free_bytes, std::size_t* total_bytes) {
  return driver_call([&](Process& process) { put_memory_info(process, free_bytes, total_bytes); });
}

VRAMGOV_EXPORT int cuMemAlloc_v2(Address* start, std::size_t bytes) {
  return driver_call([&](Process& process) {
    require(start != nullptr);
    *start = process.memory().allocate(Process::current().index, bytes);
  });
}

VRAMGOV_EXPORT int cuMemFree_v2(Address start) {
  return driver_call([&](Process& process) {
    if (start != 0) process.free(start);
  });
}

VRAMGOV_EXPORT int cuMemGetAddressRange_v2(Address* start, std::size_t* bytes, Address inside) {
  return driver_call([&](Process& process) {
    const auto extent = process.memory().find(inside);
    if (!extent) throw Failure{kInvalidValue};
    if (start != nullptr) *start = extent->start;
    if (bytes != nullptr) *bytes = extent->bytes;
  });
}

VRAMGOV_EXPORT int cuPointerGetAttribute(int* value, int which, Address inside) {
  constexpr int kIsManaged = 8;
  constexpr int kDeviceOrdinal = 9;
  if (which != kIsManaged && which != kDeviceOrdinal) return refuse("cuPointerGetAttribute");
  return driver_call([&](Process& process) {
    const auto* managed = process.managed.find(inside);
    const auto extent = process.memory().find(inside);
    require(managed != nullptr || extent || process.pinned().contains(inside));
    if (which == kIsManaged) {
      put(value, managed != nullptr ? 1 : 0);
    } else if (extent && extent->index != DeviceMemory::kOnHost) {
      put(value, process.ordinal_of(extent->index));
    } else {
      put(value, managed != nullptr ? managed->ordinal : Process::current_ordinal());
    }
  });
}

VRAMGOV_EXPORT int cuMemcpyHtoD_v2(Address to, Address from, std::size_t bytes) {
  return copy_and_wait(to, from, bytes);
}

VRAMGOV_EXPORT int cuMemcpyDtoH_v2(Address to, Address from, std::size_t bytes) {
  return copy_and_wait(to, from, bytes);
}

// A program may poll for one aligned word and never wait, as the journal does for a loss. We cannot
// see it poll, so such a word is not held back. torch copies through the runtime, where it is.
VRAMGOV_EXPORT int cuMemcpyAsync(Address to, Address from, std::size_t bytes,
                                 std::uintptr_t stream) {
  return driver_call([&](Process& process) {
    Process::current();
    const bool is_word = bytes == sizeof(std::uint32_t) && to % bytes == 0;
    if (is_word && process.pinned().contains(to, bytes) && process.memory().find(from)) {
      process.copies().copy_now(process.stream(stream), to, from, bytes);
    } else {
      process.copies().copy_async(process.stream(stream), to, from, bytes);
    }
  });
}

VRAMGOV_EXPORT int cuMemsetD8_v2(Address start, unsigned char value, std::size_t bytes) {
  return driver_call([&](Process& process) {
    process.copies().fill(process.stream(0), start, std::byte{value}, bytes);
  });
}

VRAMGOV_EXPORT int cuMemHostAlloc(void** start, std::size_t bytes, unsigned flags) {
  constexpr unsigned kKnownFlags = 7;
  return driver_call([&](Process& process) {
    Process::current();
    require(start != nullptr && bytes > 0 && flags <= kKnownFlags);
    *start = process.pinned().allocate(bytes);
  });
}

VRAMGOV_EXPORT int cuMemHostGetDevicePointer_v2(Address* on_device, Address on_host,
                                                unsigned flags) {
  return driver_call([&](Process& process) {
    Process::current();
    require(flags == 0 && process.pinned().contains(on_host));
    put(on_device, on_host);
  });
}

VRAMGOV_EXPORT int cuMemFreeHost(void* start) {
  return driver_call([&](Process& process) {
    Process::current();
    process.free_pinned(start);
  });
}

VRAMGOV_EXPORT int cuMemHostRegister_v2(Address start, std::size_t bytes, unsigned flags) {
  constexpr unsigned kKnownFlags = 15;
  return driver_call([&](Process& process) {
    Process::current();
    require(flags <= kKnownFlags);
    process.pinned().pin(start, bytes);
  });
}

VRAMGOV_EXPORT int cuMemHostUnregister(Address start) {
  return driver_call([&](Process& process) {
    Process::current();
    process.unpin(start);
  });
}

}  // namespace vramgov::dryrun
