// NVIDIA's management library, which may be missing and may deny any query.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "cuda/card.h"
#include "cuda/cuda_abi.h"
#include "os/library.h"
#include "os/process_list.h"

namespace vramgov {

// "xxxxxxxx-xxxx-xxxx-xxxx-xxxxxxxxxxxx"
std::string uuid_text(const Uuid& uuid);

class NvmlDevice {
 public:
  // By UUID, since NVML numbers devices its own way and ignores CUDA_VISIBLE_DEVICES.
  static std::optional<NvmlDevice> find(const Uuid& uuid) { return find(uuid_text(uuid)); }
  static std::optional<NvmlDevice> find(const std::string& identity);
  // In NVML's order.
  static std::vector<NvmlDevice> all();
  // "580.65.06"
  static std::optional<std::string> driver_release();

  // As `uuid_text` has it.
  std::optional<std::string> identity() const;
  std::optional<std::string> model() const;
  // As CUDA counts it: the total leaves out what the driver keeps for itself.
  std::optional<CardMemory> memory() const;
  std::optional<Bytes> free_bytes() const;
  // Without their names. In a container, the PIDs may be the host's.
  std::optional<std::vector<Tenant>> tenants() const;
  std::vector<CardProcess> processes() const;

 private:
  NvmlDevice(Library library, void* handle) : library_(library), handle_(handle) {}

  Library library_;
  void* handle_;
};

}  // namespace vramgov
