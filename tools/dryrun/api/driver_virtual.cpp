// The CUDA driver: virtual memory, with the rules that cuda.h gives for each call.
#include <span>

#include "dryrun/api/call.h"

namespace vramgov::dryrun {
namespace {

using Handle = DeviceMemory::Handle;
using Access = DeviceMemory::Access;
using Flags = unsigned long long;

constexpr int kPinnedType = 1;
constexpr int kAsDescriptor = 1;

struct Location {
  enum Type : int { kDevice = 1, kHost, kHostNuma } type;
  int id;
};

// The start of CUmemAllocationProp.
struct AllocationProperties {
  int type;
  int handle_types;
  Location location;
  const void* for_windows;
};

struct AccessDescription {
  Location location;
  Access access;
};

template <class Body>
int virtual_call(Flags flags, const Body& body) {
  return driver_call([&](Process& process) {
    require(!process.card().lacks_virtual_memory, kNotSupported);
    require(flags == 0);
    body(process);
  });
}

// Where such memory would lie.
int index_of(Process& process, const AllocationProperties* properties) {
  require(properties != nullptr);
  const auto& [type, handle_types, location, for_windows] = *properties;
  require(type == kPinnedType && for_windows == nullptr);
  require(handle_types == 0 || (handle_types == kAsDescriptor && !process.card().lacks_sharing),
          kNotSupported);
  if (location.type == Location::kDevice) return process.context(location.id).index;
  require(!process.card().lacks_host_pages);
  require(location.type == Location::kHost
              ? handle_types == 0
              : location.type == Location::kHostNuma && location.id == 0);
  require(handle_types == 0, kNotSupported);
  return DeviceMemory::kOnHost;
}

}  // namespace

VRAMGOV_EXPORT int cuMemGetAllocationGranularity(std::size_t* bytes,
                                                 const AllocationProperties* properties,
                                                 int which) {
  return virtual_call(0, [&](Process& process) {
    index_of(process, properties);
    require(which == 0 || which == 1);
    put(bytes, DeviceMemory::kGranularityBytes);
  });
}

VRAMGOV_EXPORT int cuMemAddressReserve(Address* start, std::size_t bytes, std::size_t alignment,
                                       Address /*hint*/, Flags flags) {
  return virtual_call(flags, [&](Process& process) {
    require(start != nullptr);
    *start = process.memory().reserve(bytes, alignment);
  });
}

VRAMGOV_EXPORT int cuMemAddressFree(Address start, std::size_t bytes) {
  return virtual_call(0, [&](Process& process) { process.memory().unreserve(start, bytes); });
}

VRAMGOV_EXPORT int cuMemCreate(Handle* handle, std::size_t bytes,
                               const AllocationProperties* properties, Flags flags) {
  return virtual_call(flags, [&](Process& process) {
    require(handle != nullptr);
    const int index = index_of(process, properties);
    *handle = process.memory().create(index, bytes, properties->handle_types == kAsDescriptor);
  });
}

VRAMGOV_EXPORT int cuMemRelease(Handle handle) {
  return virtual_call(0, [&](Process& process) { process.memory().release(handle); });
}

VRAMGOV_EXPORT int cuMemMap(Address start, std::size_t bytes, std::size_t offset, Handle handle,
                            Flags flags) {
  return virtual_call(flags, [&](Process& process) {
    require(offset == 0);
    process.memory().map(start, bytes, handle);
  });
}

VRAMGOV_EXPORT int cuMemUnmap(Address start, std::size_t bytes) {
  return virtual_call(0, [&](Process& process) { process.memory().unmap(start, bytes); });
}

VRAMGOV_EXPORT int cuMemSetAccess(Address start, std::size_t bytes,
                                  const AccessDescription* descriptions, std::size_t count) {
  return virtual_call(0, [&](Process& process) {
    const auto extent = process.memory().find(start);
    if (!extent || descriptions == nullptr || count == 0) throw Failure{kInvalidValue};
    const bool on_host = extent->index == DeviceMemory::kOnHost;
    for (const auto& [location, access] : std::span(descriptions, count)) {
      require(access == Access::kNone || access == Access::kRead || access == Access::kReadWrite);
      if (location.type != Location::kDevice) {
        require(on_host);
        continue;
      }
      // No device is another's peer here.
      const int index = process.context(location.id).index;
      require(index == extent->index || on_host, kInvalidDevice);
      process.memory().set_access(start, bytes, index, access);
    }
  });
}

VRAMGOV_EXPORT int cuMemExportToShareableHandle(int* descriptor, Handle handle, int type,
                                                Flags flags) {
  return virtual_call(flags, [&](Process& process) {
    require(descriptor != nullptr && type == kAsDescriptor);
    *descriptor = process.memory().export_descriptor(handle);
  });
}

VRAMGOV_EXPORT int cuMemImportFromShareableHandle(Handle* handle, std::intptr_t descriptor,
                                                  int type) {
  return virtual_call(0, [&](Process& process) {
    require(handle != nullptr);
    require(type == kAsDescriptor && !process.card().lacks_sharing, kNotSupported);
    *handle = process.memory().import_descriptor(static_cast<int>(descriptor));
  });
}

}  // namespace vramgov::dryrun
