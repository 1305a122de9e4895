// The CUDA driver: allocating, copying and virtual memory.
#include "dryrun/api/call.h"
#include "dryrun/linking/refusal.h"

namespace vramgov::dryrun {
namespace {

using Handle = DeviceMemory::Handle;

// The start of CUmemAllocationProp.
struct AllocationProperties {
  int type;
  int handle_types;
  int location_type;
  int location_id;
};
constexpr int kPinnedType = 1;
constexpr int kOnDevice = 1;

int copy_and_wait(Address to, Address from, std::size_t bytes) {
  return driver_call([&](Process& process) {
    Process::current();
    ++process.synchronisations;
    process.memory().copy(to, from, bytes);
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
    if (start != 0) process.memory().free(start);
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

VRAMGOV_EXPORT int cuMemcpyHtoD_v2(Address to, Address from, std::size_t bytes) {
  return copy_and_wait(to, from, bytes);
}

VRAMGOV_EXPORT int cuMemcpyDtoH_v2(Address to, Address from, std::size_t bytes) {
  return copy_and_wait(to, from, bytes);
}

VRAMGOV_EXPORT int cuMemsetD8_v2(Address start, unsigned char value, std::size_t bytes) {
  return driver_call(
      [&](Process& process) { process.memory().fill(start, std::byte{value}, bytes); });
}

VRAMGOV_EXPORT int cuMemGetAllocationGranularity(std::size_t* bytes) {
  return driver_call([&](Process&) { put(bytes, DeviceMemory::kGranularityBytes); });
}

VRAMGOV_EXPORT int cuMemAddressReserve(Address* start, std::size_t bytes, std::size_t alignment) {
  return driver_call([&](Process& process) {
    require(start != nullptr);
    *start = process.memory().reserve(bytes, alignment);
  });
}

VRAMGOV_EXPORT int cuMemAddressFree(Address start, std::size_t bytes) {
  return driver_call([&](Process& process) { process.memory().unreserve(start, bytes); });
}

VRAMGOV_EXPORT int cuMemCreate(Handle* handle, std::size_t bytes,
                               const AllocationProperties* properties) {
  if (properties != nullptr && properties->location_type > kOnDevice) {
    return refuse("cuMemCreate in host memory");
  }
  return driver_call([&](Process& process) {
    require(handle != nullptr && properties != nullptr);
    require(properties->type == kPinnedType && properties->location_type == kOnDevice);
    *handle = process.memory().create(process.context(properties->location_id).index, bytes);
  });
}

VRAMGOV_EXPORT int cuMemRelease(Handle handle) {
  return driver_call([&](Process& process) { process.memory().release(handle); });
}

VRAMGOV_EXPORT int cuMemMap(Address start, std::size_t bytes, std::size_t offset, Handle handle) {
  return driver_call([&](Process& process) {
    require(offset == 0);
    process.memory().map(start, bytes, handle);
  });
}

VRAMGOV_EXPORT int cuMemUnmap(Address start, std::size_t bytes) {
  return driver_call([&](Process& process) { process.memory().unmap(start, bytes); });
}

VRAMGOV_EXPORT int cuMemSetAccess(Address start, std::size_t bytes) {
  return driver_call([&](Process& process) { require(process.memory().backed(start, bytes)); });
}

}  // namespace vramgov::dryrun
