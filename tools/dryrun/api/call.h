// What the entry points share. They are declared with plain types that have the real ABI.
#pragma once

#include <cstddef>
#include <mutex>
#include <new>

#include "dryrun/api/process.h"
#include "dryrun/books/status.h"
#include "dryrun/linking/imports.h"

#define VRAMGOV_EXPORT extern "C" [[gnu::visibility("default")]]

// An entry point with nothing to do. C's calling conventions let it ignore its arguments.
#define VRAMGOV_SUCCEEDS(name) \
  VRAMGOV_EXPORT int name() { return 0; }

// An entry point whose first argument receives a handle, with nothing behind it.
#define VRAMGOV_CREATES(name)                                                    \
  VRAMGOV_EXPORT int name(void** handle) {                                       \
    return locked([&](Process& process) { put(handle, process.new_handle()); }); \
  }

namespace vramgov::dryrun {

// What cudaGetLastError returns.
inline thread_local Status last_error = kSuccess;

inline Address address(const void* pointer) { return reinterpret_cast<Address>(pointer); }

template <class Out, class Value>
void put(Out* out, const Value& value) {
  require(out != nullptr);
  *out = value;
}

template <class Body>
Status locked(const Body& body) noexcept {
  try {
    Process& process = Process::get();
    const std::lock_guard lock(process.mutex);
    body(process);
    return kSuccess;
  } catch (const Failure& failure) {
    return failure.status;
  } catch (...) {
    return kOperatingSystem;
  }
}

template <class Body>
Status driver_call(const Body& body) noexcept {
  return locked([&](Process& process) {
    require(process.initialised(), kNotInitialized);
    body(process);
  });
}

template <class Body>
Status runtime_call(const Body& body) noexcept {
  // torch asks for the current device before it uses any library, also one it has just loaded.
  refuse_new_imports();
  const Status status = locked([&](Process& process) {
    process.initialise();
    body(process);
  });
  if (status != kSuccess) last_error = status;
  return status;
}

// A runtime call that needs a context on the current device.
template <class Body>
Status context_call(const Body& body) noexcept {
  return runtime_call([&](Process& process) {
    process.activate();
    body(process);
  });
}

inline void put_memory_info(Process& process, std::size_t* free_bytes, std::size_t* total_bytes) {
  const Bytes total = process.card().memory_bytes;
  const Bytes used = process.ledger().used_bytes(Process::current().index);
  if (free_bytes != nullptr) *free_bytes = total - used;
  if (total_bytes != nullptr) *total_bytes = total;
}

}  // namespace vramgov::dryrun
