// The machine's devices, and who is on them.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "launch/holder.h"
#include "os/process_list.h"

namespace vramgov {

// What cannot be read is unknown.
struct DeviceView {
  std::string name;      // "cpu", or "gpu0" as nvidia-smi numbers them
  std::string identity;  // as `Device` has it
  std::optional<std::string> model;
  std::optional<Bytes> total_bytes;
  std::optional<Bytes> used_bytes;
  std::optional<std::vector<Tenant>> tenants;  // the largest first
  std::vector<Hold> holds;
};

// The cards, and then the host. It makes no CUDA context.
std::vector<DeviceView> view_devices(std::size_t most_tenants);

// The largest of the other processes on one device.
std::optional<std::vector<Tenant>> neighbours_on(const Device& device, std::size_t most);

}  // namespace vramgov
