// The CUDA runtime: devices, errors and the way to the driver.
#include <cstdio>
#include <utility>

#include "dryrun/api/call.h"
#include "dryrun/api/properties.h"
#include "dryrun/linking/symbols.h"

namespace vramgov::dryrun {
namespace {

int get_properties(std::byte* out, int ordinal, int runtime_major) {
  return runtime_call([&](Process& process) {
    require(out != nullptr);
    write_properties(process.card(), process.context(ordinal).index, runtime_major, out);
  });
}

}  // namespace

VRAMGOV_EXPORT int cudaGetDeviceCount(int* count) {
  if (count != nullptr) *count = 0;
  return runtime_call([&](Process& process) { put(count, process.device_count()); });
}

VRAMGOV_EXPORT int cudaGetDevice(int* ordinal) {
  return runtime_call([&](Process&) { put(ordinal, Process::current_ordinal()); });
}

VRAMGOV_EXPORT int cudaSetDevice(int ordinal) {
  return runtime_call([&](Process& process) { process.activate(ordinal); });
}

// CUDA 12's headers rename the call, and 13's do not, so the name tells the caller's layout.
VRAMGOV_EXPORT int cudaGetDeviceProperties_v2(std::byte* out, int ordinal) {
  return get_properties(out, ordinal, 12);
}

VRAMGOV_EXPORT int cudaGetDeviceProperties(std::byte* out, int ordinal) {
  const bool only_12 = is_loaded("libcudart.so.12") && !is_loaded("libcudart.so.13");
  return get_properties(out, ordinal, only_12 ? 12 : 13);
}

VRAMGOV_EXPORT int cudaDeviceGetAttribute(int* value, int which, int ordinal) {
  return runtime_call([&](Process& process) {
    put(value, attribute(process.card(), process.context(ordinal).index, which));
  });
}

VRAMGOV_EXPORT int cudaDeviceGetPCIBusId(char* text, int length, int ordinal) {
  return runtime_call([&](Process& process) {
    require(text != nullptr && length > 0);
    std::snprintf(text, length, "%s", Card::pci_text(process.context(ordinal).index).c_str());
  });
}

VRAMGOV_EXPORT int cudaDeviceCanAccessPeer(int* can, int, int) {
  return runtime_call([&](Process&) { put(can, 0); });
}

VRAMGOV_EXPORT int cudaDriverGetVersion(int* version) {
  return locked([&](Process&) { put(version, kDriverVersion); });
}

VRAMGOV_EXPORT int cudaGetLastError() { return std::exchange(last_error, kSuccess); }
VRAMGOV_EXPORT int cudaPeekAtLastError() { return last_error; }

VRAMGOV_EXPORT int cudaGetDriverEntryPoint(const char* name, void** function, unsigned long long,
                                           int* result) {
  if (name == nullptr || function == nullptr) return last_error = kInvalidValue;
  *function = driver_entry_point(name);
  if (result != nullptr) *result = 0;
  return kSuccess;
}

VRAMGOV_EXPORT int cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned,
                                                    unsigned long long flags, int* result) {
  return cudaGetDriverEntryPoint(name, function, flags, result);
}

VRAMGOV_SUCCEEDS(cudaProfilerStart)
VRAMGOV_SUCCEEDS(cudaProfilerStop)

}  // namespace vramgov::dryrun
