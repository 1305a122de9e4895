// The CUDA driver: devices and contexts. A CUdevice is an ordinal.
#include <cstdio>

#include "dryrun/api/call.h"
#include "dryrun/api/properties.h"
#include "dryrun/linking/imports.h"
#include "dryrun/linking/symbols.h"

namespace vramgov::dryrun {

VRAMGOV_EXPORT int cuInit(unsigned flags) {
  refuse_new_imports();
  return locked([&](Process& process) {
    require(flags == 0);
    process.initialise();
  });
}

VRAMGOV_EXPORT int cuDriverGetVersion(int* version) {
  return locked([&](Process&) { put(version, kDriverVersion); });
}

VRAMGOV_EXPORT int cuGetProcAddress_v2(const char* name, void** function, int, std::uint64_t,
                                       int* result) {
  if (name == nullptr || function == nullptr) return kInvalidValue;
  *function = driver_entry_point(name);
  if (result != nullptr) *result = 0;
  return kSuccess;
}

VRAMGOV_EXPORT int cuDeviceGetCount(int* count) {
  return driver_call([&](Process& process) { put(count, process.device_count()); });
}

VRAMGOV_EXPORT int cuDeviceGet(int* device, int ordinal) {
  return driver_call([&](Process& process) { put(device, process.context(ordinal).ordinal); });
}

VRAMGOV_EXPORT int cuDeviceGetName(char* name, int length, int device) {
  return driver_call([&](Process& process) {
    process.context(device);
    require(name != nullptr && length > 0);
    std::snprintf(name, length, "%s", kDeviceName);
  });
}

VRAMGOV_EXPORT int cuDeviceGetUuid_v2(Uuid* uuid, int device) {
  return driver_call(
      [&](Process& process) { put(uuid, Card::uuid(process.context(device).index)); });
}

VRAMGOV_EXPORT int cuDeviceGetUuid(Uuid* uuid, int device) {
  return cuDeviceGetUuid_v2(uuid, device);
}

VRAMGOV_EXPORT int cuDeviceGetAttribute(int* value, int which, int device) {
  return driver_call([&](Process& process) {
    put(value, attribute(process.card(), process.context(device).index, which));
  });
}

VRAMGOV_EXPORT int cuDeviceCanAccessPeer(int* can, int device, int peer) {
  return driver_call([&](Process& process) {
    process.context(device);
    process.context(peer);
    put(can, 0);
  });
}

VRAMGOV_EXPORT int cuDeviceTotalMem_v2(std::size_t* bytes, int device) {
  return driver_call([&](Process& process) {
    process.context(device);
    put(bytes, process.card().memory_bytes);
  });
}

VRAMGOV_EXPORT int cuDevicePrimaryCtxRetain(Context** context, int device) {
  return driver_call([&](Process& process) {
    require(context != nullptr);
    process.retain(process.context(device));
    *context = &process.context(device);
  });
}

VRAMGOV_EXPORT int cuDevicePrimaryCtxRelease_v2(int device) {
  return driver_call([&](Process& process) { process.release(process.context(device)); });
}

VRAMGOV_EXPORT int cuDevicePrimaryCtxRelease(int device) {
  return cuDevicePrimaryCtxRelease_v2(device);
}

VRAMGOV_EXPORT int cuDevicePrimaryCtxGetState(int device, unsigned* flags, int* active) {
  return driver_call([&](Process& process) {
    put(active, process.context(device).retains > 0 ? 1 : 0);
    put(flags, 0);
  });
}

VRAMGOV_EXPORT int cuCtxGetCurrent(Context** context) {
  return driver_call([&](Process&) {
    put(context, Process::stack().empty() ? nullptr : Process::stack().back());
  });
}

VRAMGOV_EXPORT int cuCtxSetCurrent(const void* context) {
  return driver_call([&](Process& process) {
    Process::make_current(context == nullptr ? nullptr : &process.context(context));
  });
}

VRAMGOV_EXPORT int cuCtxPushCurrent_v2(const void* context) {
  return driver_call(
      [&](Process& process) { Process::stack().push_back(&process.context(context)); });
}

VRAMGOV_EXPORT int cuCtxPopCurrent_v2(Context** context) {
  return driver_call([&](Process&) {
    require(!Process::stack().empty(), kInvalidContext);
    if (context != nullptr) *context = Process::stack().back();
    Process::stack().pop_back();
  });
}

VRAMGOV_EXPORT int cuCtxGetDevice(int* device) {
  return driver_call([&](Process&) { put(device, Process::current().ordinal); });
}

VRAMGOV_EXPORT int cuCtxSynchronize() {
  return driver_call([](Process& process) {
    process.copies().wait_for_device(Process::current().ordinal);
    ++process.synchronisations;
  });
}

VRAMGOV_EXPORT int cuStreamSynchronize(std::uintptr_t stream) {
  return driver_call([&](Process& process) {
    Process::current();
    process.copies().wait_for_stream(process.stream(stream));
    ++process.synchronisations;
  });
}

// torch listens to the driver's log, to add it to its errors. Ours is always empty.
VRAMGOV_SUCCEEDS(cuThreadExchangeStreamCaptureMode)
VRAMGOV_SUCCEEDS(cuLogsRegisterCallback)
VRAMGOV_SUCCEEDS(cuLogsUnregisterCallback)

}  // namespace vramgov::dryrun
