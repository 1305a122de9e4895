// NVML. It shows every device whatever CUDA_VISIBLE_DEVICES says, and needs no context.
#include <strings.h>

#include <cstdio>
#include <string>

#include "dryrun/api/call.h"
#include "dryrun/linking/refusal.h"

namespace vramgov::dryrun {
namespace {

enum Result : int {
  kOk = 0,
  kUninitialized = 1,
  kInvalidArgument = 2,
  kUnsupported = 3,
  kNoPermission = 4,
  kNotFound = 6,
  kInsufficientSize = 7,
  kDriverNotLoaded = 9,
  kVersionMismatch = 25,
  kUnknown = 999,
};

struct Memory {
  Bytes total, free, used;
};
struct MemoryV2 {
  unsigned version;
  Bytes total, reserved, free, used;
};
struct ProcessV1 {
  unsigned pid;
  Bytes used;
};
struct ProcessV3 {
  unsigned pid;
  Bytes used;
  unsigned gpu_instance = ~0U;
  unsigned compute_instance = ~0U;
};
// The start of nvmlGpuFabricInfoV_t, versions 2 and 3. A state of 0 means that there is no fabric.
struct FabricInfo {
  unsigned version;
  Uuid cluster{};
  int status = kOk;
  unsigned clique = 0;
  std::uint8_t state = 0;
};

// Linux gives out no PID above 2^22, so a shifted one never names a local process.
constexpr unsigned kForeignPidShift = 1U << 22U;

// A device's handle is its index plus one.
using Device = std::uintptr_t;

template <class Body>
int nvml_call(const Body& body) {
  Result result = kUninitialized;
  const Status status = locked([&](Process& process) {
    if (process.nvml_users > 0) result = body(process);
  });
  if (status == kSuccess) return result;
  return status == kInvalidValue ? kInvalidArgument : kUnknown;
}

template <class Body>
int device_call(Device device, const Body& body) {
  return nvml_call([&](Process& process) {
    require(device >= 1 && device <= static_cast<Device>(process.card().count));
    return body(process, static_cast<int>(device - 1));
  });
}

template <class Matches>
int find_device(const char* name, Device* device, const Matches& matches) {
  return nvml_call([&](Process& process) {
    require(name != nullptr);
    for (int index = 0; index < process.card().count; ++index) {
      if (!matches(index)) continue;
      put(device, index + 1);
      return kOk;
    }
    return kNotFound;
  });
}

Result put_text(char* out, unsigned length, const std::string& text) {
  require(out != nullptr);
  if (length <= text.size()) return kInsufficientSize;
  std::snprintf(out, length, "%s", text.c_str());
  return kOk;
}

template <class Entry>
int list_processes(Device device, unsigned* count, Entry* entries, bool compute) {
  return device_call(device, [&](Process& process, int index) {
    require(count != nullptr);
    if (process.card().nvml_denied) return kNoPermission;
    const auto holders = compute ? process.ledger().holders(index) : std::vector<Ledger::Holder>();
    const unsigned room = *count;
    *count = holders.size();
    if (room < holders.size()) return kInsufficientSize;
    const unsigned shift = process.card().foreign_pids ? kForeignPidShift : 0;
    for (const auto& holder : holders) put(entries++, Entry{holder.pid + shift, holder.bytes});
    return kOk;
  });
}

}  // namespace

VRAMGOV_EXPORT int nvmlInit_v2() {
  const Status status = locked([](Process& process) {
    process.ledger();
    ++process.nvml_users;
  });
  return status == kSuccess ? kOk : kDriverNotLoaded;
}

VRAMGOV_EXPORT int nvmlInit() { return nvmlInit_v2(); }
VRAMGOV_EXPORT int nvmlInitWithFlags() { return nvmlInit_v2(); }

VRAMGOV_EXPORT int nvmlShutdown() {
  return nvml_call([](Process& process) {
    --process.nvml_users;
    return kOk;
  });
}

VRAMGOV_EXPORT const char* nvmlErrorString(int result) {
  if (result == kUnsupported) return last_refusal();
  if (result == kNoPermission) return "Insufficient Permissions";
  return result == kOk ? "Success" : "NVML error on the dry-run GPU";
}

VRAMGOV_EXPORT int nvmlSystemGetCudaDriverVersion_v2(int* version) {
  if (version == nullptr) return kInvalidArgument;
  *version = kDriverVersion;
  return kOk;
}

VRAMGOV_EXPORT int nvmlDeviceGetCount_v2(unsigned* count) {
  return nvml_call([&](Process& process) {
    put(count, process.card().count);
    return kOk;
  });
}

VRAMGOV_EXPORT int nvmlDeviceGetHandleByIndex_v2(unsigned index, Device* device) {
  return device_call(Device{index} + 1, [&](Process&, int) {
    put(device, index + 1);
    return kOk;
  });
}

VRAMGOV_EXPORT int nvmlDeviceGetHandleByUUID(const char* uuid, Device* device) {
  return find_device(uuid, device, [&](int index) { return Card::uuid_text(index) == uuid; });
}

VRAMGOV_EXPORT int nvmlDeviceGetHandleByPciBusId_v2(const char* id, Device* device) {
  return find_device(id, device, [&](int index) {
    // The domain may have four digits or eight.
    const std::string text = Card::pci_text(index);
    return strcasecmp(id, text.c_str()) == 0 || strcasecmp(id, ("0000" + text).c_str()) == 0;
  });
}

VRAMGOV_EXPORT int nvmlDeviceGetUUID(Device device, char* uuid, unsigned length) {
  return device_call(
      device, [&](Process&, int index) { return put_text(uuid, length, Card::uuid_text(index)); });
}

VRAMGOV_EXPORT int nvmlDeviceGetName(Device device, char* name, unsigned length) {
  return device_call(device, [&](Process&, int) { return put_text(name, length, kDeviceName); });
}

VRAMGOV_EXPORT int nvmlDeviceGetGpuFabricInfoV(Device device, FabricInfo* info) {
  return device_call(device, [&](Process&, int) {
    require(info != nullptr);
    *info = FabricInfo{.version = info->version};
    return kOk;
  });
}

VRAMGOV_EXPORT int nvmlDeviceGetMemoryInfo(Device device, Memory* memory) {
  return device_call(device, [&](Process& process, int index) {
    if (process.card().nvml_denied) return kNoPermission;
    const Bytes total = process.card().memory_bytes;
    const Bytes used = process.ledger().used_bytes(index);
    put(memory, Memory{total, total - used, used});
    return kOk;
  });
}

VRAMGOV_EXPORT int nvmlDeviceGetMemoryInfo_v2(Device device, MemoryV2* memory) {
  if (memory == nullptr) return kInvalidArgument;
  if (memory->version != (sizeof(MemoryV2) | 2U << 24U)) return kVersionMismatch;
  Memory plain{};
  const int result = nvmlDeviceGetMemoryInfo(device, &plain);
  if (result == kOk) *memory = {memory->version, plain.total, 0, plain.free, plain.used};
  return result;
}

VRAMGOV_EXPORT int nvmlDeviceGetComputeRunningProcesses(Device device, unsigned* count,
                                                        ProcessV1* entries) {
  return list_processes(device, count, entries, true);
}

VRAMGOV_EXPORT int nvmlDeviceGetGraphicsRunningProcesses(Device device, unsigned* count,
                                                         ProcessV1* entries) {
  return list_processes(device, count, entries, false);
}

VRAMGOV_EXPORT int nvmlDeviceGetComputeRunningProcesses_v3(Device device, unsigned* count,
                                                           ProcessV3* entries) {
  return list_processes(device, count, entries, true);
}

VRAMGOV_EXPORT int nvmlDeviceGetGraphicsRunningProcesses_v3(Device device, unsigned* count,
                                                            ProcessV3* entries) {
  return list_processes(device, count, entries, false);
}

}  // namespace vramgov::dryrun
