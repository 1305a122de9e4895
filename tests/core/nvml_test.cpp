// NVML as real drivers have it, where they differ from the dry-run GPU.
#include "cuda/nvml.h"

#include <cstdint>
#include <cstring>

#include "check.h"
#include "cuda/nvml_abi.h"

using namespace vramgov;

namespace {

constexpr int kUnsupported = 3;
constexpr unsigned kProcesses = 40;

struct Driver {
  bool has_first_version = true;
  std::size_t third_version_entry_bytes = sizeof(NvmlInstanceProcess);
  std::uint64_t reserved_bytes = kGiB;
} driver;

int list(unsigned* count, char* entries, std::size_t entry_bytes) {
  if (*count < kProcesses) return kNvmlInsufficientSize;
  *count = kProcesses;
  std::memset(entries, 0xff, kProcesses * entry_bytes);
  for (unsigned index = 0; index < kProcesses; ++index) {
    const NvmlProcess entry{100 + index, index == 0 ? kNvmlNotAvailable : index * kMiB};
    std::memcpy(entries + index * entry_bytes, &entry, sizeof entry);
  }
  return kNvmlSuccess;
}

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

int nvmlInit_v2() { return kNvmlSuccess; }

int nvmlDeviceGetHandleByUUID(const char* uuid, void** device) {
  *device = &driver;
  return std::strcmp(uuid, "MIG-abc") == 0 ? kNvmlSuccess : kUnsupported;
}

int nvmlDeviceGetMemoryInfo(void* /*device*/, NvmlMemory* memory) {
  *memory = {80 * kGiB, 79 * kGiB, kGiB};
  return kNvmlSuccess;
}

int nvmlDeviceGetMemoryInfo_v2(void* /*device*/, NvmlMemoryDetails* memory) {
  memory->reserved = driver.reserved_bytes;
  return kNvmlSuccess;
}

int nvmlDeviceGetComputeRunningProcesses(void* /*device*/, unsigned* count, char* entries) {
  return driver.has_first_version ? list(count, entries, sizeof(NvmlProcess)) : kUnsupported;
}

int nvmlDeviceGetComputeRunningProcesses_v3(void* /*device*/, unsigned* count, char* entries) {
  return list(count, entries, driver.third_version_entry_bytes);
}
}
#pragma GCC visibility pop

TEST(what_the_driver_keeps_is_not_shown_as_used) {
  const auto card = NvmlDevice::find("abc");
  const auto memory = card ? card->memory() : std::nullopt;
  CHECK(memory && memory->total_bytes == 79 * kGiB && memory->free_bytes == 79 * kGiB);
  driver.reserved_bytes = kNvmlNotAvailable;
  const auto unknown = card ? card->memory() : std::nullopt;
  CHECK(unknown && unknown->total_bytes == 80 * kGiB);
}

TEST(processes_are_read_right_from_any_driver) {
  const auto card = NvmlDevice::find("abc");
  for (const Driver version : {Driver{true, 32}, Driver{false, 24}}) {
    driver = version;
    const auto tenants = (card ? card->tenants() : std::nullopt).value_or(std::vector<Tenant>{});
    CHECK(tenants.size() == kProcesses && !tenants[0].used_bytes);
    for (int index = 1; index < std::ssize(tenants); ++index) {
      CHECK(tenants[index].pid == 100 + index && tenants[index].used_bytes == index * kMiB);
    }
  }
}
