// The CUDA runtime: allocating and copying.
#include "dryrun/api/call.h"

namespace vramgov::dryrun {
namespace {

// The part of cudaPointerAttributes that CUDA 12 and 13 share.
struct PointerAttributes {
  enum Type : int { kUnregistered, kHost, kDevice, kManaged } type;
  int ordinal;
  const void* on_device;
  const void* on_host;
};

}  // namespace

VRAMGOV_EXPORT int cudaMalloc(Address* start, std::size_t bytes) {
  return context_call([&](Process& process) {
    put(start, 0);
    if (bytes > 0) *start = process.memory().allocate(Process::current().index, bytes);
  });
}

VRAMGOV_EXPORT int cudaFree(Address start) {
  if (start == 0) return context_call([](Process&) {});
  return runtime_call([&](Process& process) { process.free(start); });
}

VRAMGOV_EXPORT int cudaMemGetInfo(std::size_t* free_bytes, std::size_t* total_bytes) {
  return context_call([&](Process& process) { put_memory_info(process, free_bytes, total_bytes); });
}

// From now on this process fails to allocate once it has taken `bytes` more than it holds.
VRAMGOV_EXPORT int vramgov_dryrun_leave_room(Bytes bytes) {
  return context_call([&](Process& process) {
    Ledger& ledger = process.ledger();
    ledger.set_capacity(ledger.used_bytes(Process::current().index) + bytes);
  });
}

VRAMGOV_EXPORT int cudaHostAlloc(void** start, std::size_t bytes, unsigned) {
  return context_call([&](Process& process) {
    put(start, nullptr);
    if (bytes > 0) *start = process.pinned().allocate(bytes);
  });
}

VRAMGOV_EXPORT int cudaMallocHost(void** start, std::size_t bytes) {
  return cudaHostAlloc(start, bytes, 0);
}

VRAMGOV_EXPORT int cudaFreeHost(void* start) {
  return runtime_call([&](Process& process) {
    if (start != nullptr) process.free_pinned(start);
  });
}

VRAMGOV_EXPORT int cudaHostRegister(Address start, std::size_t bytes, unsigned) {
  return context_call([&](Process& process) { process.pinned().pin(start, bytes); });
}

VRAMGOV_EXPORT int cudaHostUnregister(Address start) {
  return runtime_call([&](Process& process) { process.unpin(start); });
}

VRAMGOV_EXPORT int cudaPointerGetAttributes(PointerAttributes* out, const void* pointer) {
  return runtime_call([&](Process& process) {
    PointerAttributes found{PointerAttributes::kUnregistered, -2, nullptr, pointer};
    if (const auto extent = process.memory().find(address(pointer))) {
      found = {PointerAttributes::kHost, Process::current_ordinal(), pointer, nullptr};
      if (extent->index != DeviceMemory::kOnHost) {
        found = {PointerAttributes::kDevice, process.ordinal_of(extent->index), pointer, nullptr};
      }
    } else if (process.pinned().contains(address(pointer))) {
      found = {PointerAttributes::kHost, Process::current_ordinal(), pointer, pointer};
    } else if (const auto* block = process.managed.find(address(pointer))) {
      found = {PointerAttributes::kManaged, block->ordinal, pointer, pointer};
    }
    put(out, found);
  });
}

// Addresses tell which side is the device, so the copies ignore their direction.
VRAMGOV_EXPORT int cudaMemcpy(Address to, Address from, std::size_t bytes) {
  return context_call([&](Process& process) {
    ++process.synchronisations;
    process.copies().copy(process.stream(0), to, from, bytes);
  });
}

VRAMGOV_EXPORT int cudaMemcpyAsync(Address to, Address from, std::size_t bytes, int /*direction*/,
                                   std::uintptr_t stream) {
  return context_call([&](Process& process) {
    process.copies().copy_async(process.stream(stream), to, from, bytes);
  });
}

VRAMGOV_EXPORT int cudaMemcpyPeerAsync(Address to, int to_ordinal, Address from, int from_ordinal,
                                       std::size_t bytes, std::uintptr_t stream) {
  return context_call([&](Process& process) {
    process.copies().copy_peer_async(process.stream(stream), to, process.context(to_ordinal).index,
                                     from, process.context(from_ordinal).index, bytes);
  });
}

VRAMGOV_EXPORT int cudaMemcpy2DAsync(Address to, std::size_t to_pitch, Address from,
                                     std::size_t from_pitch, std::size_t width, std::size_t rows,
                                     int /*direction*/, std::uintptr_t stream) {
  return context_call([&](Process& process) {
    require(width <= to_pitch && width <= from_pitch);
    const StreamId id = process.stream(stream);
    for (std::size_t row = 0; row < rows; ++row) {
      process.copies().copy_async(id, to + row * to_pitch, from + row * from_pitch, width);
    }
  });
}

VRAMGOV_EXPORT int cudaMemset(Address start, int value, std::size_t bytes) {
  return context_call([&](Process& process) {
    process.copies().fill(process.stream(0), start, static_cast<std::byte>(value), bytes);
  });
}

VRAMGOV_EXPORT int cudaMemsetAsync(Address start, int value, std::size_t bytes,
                                   std::uintptr_t stream) {
  return context_call([&](Process& process) {
    process.copies().fill_async(process.stream(stream), start, static_cast<std::byte>(value),
                                bytes);
  });
}

}  // namespace vramgov::dryrun
