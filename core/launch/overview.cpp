#include "launch/overview.h"

#include <algorithm>

#include "cuda/nvml.h"
#include "os/host_sensor.h"

namespace vramgov {
namespace {

constexpr Bytes kSmallestNeighbourBytes = 32 * kMiB;  // which leaves out shells and daemons

std::vector<Tenant> largest_by_name(std::vector<Tenant> tenants, std::size_t most) {
  std::ranges::stable_sort(tenants, std::greater{}, &Tenant::used_bytes);
  tenants.resize(std::min(tenants.size(), most));
  for (Tenant& tenant : tenants) look_up_name(tenant);
  return tenants;
}

DeviceView view_card(const NvmlDevice& card, std::size_t index, std::size_t most_tenants) {
  DeviceView view;
  view.name = "gpu" + std::to_string(index);
  view.identity = card.identity().value_or("");
  view.model = card.model();
  if (const auto memory = card.memory()) {
    view.total_bytes = memory->total_bytes;
    view.used_bytes = memory->total_bytes - memory->free_bytes;
  }
  if (const auto tenants = card.tenants()) view.tenants = largest_by_name(*tenants, most_tenants);
  return view;
}

DeviceView view_host(std::size_t most_tenants) {
  const HostReading host = HostSensor().read();
  DeviceView view;
  view.name = view.identity = "cpu";
  view.model = "RAM";
  view.total_bytes = host.total_bytes;
  view.used_bytes = std::max<Bytes>(host.total_bytes - host.available_bytes, 0);
  view.tenants = largest_by_name(tenants_of_ram(), most_tenants);
  return view;
}

}  // namespace

std::vector<DeviceView> view_devices(std::size_t most_tenants) {
  std::vector<DeviceView> views;
  for (const NvmlDevice& card : NvmlDevice::all()) {
    views.push_back(view_card(card, views.size(), most_tenants));
  }
  views.push_back(view_host(most_tenants));
  for (DeviceView& view : views) view.holds = list_holds(view.identity);
  return views;
}

std::optional<std::vector<Tenant>> neighbours_on(const Device& device, std::size_t most) {
  std::optional<std::vector<Tenant>> tenants;
  if (device.identity() == "cpu") {
    tenants = tenants_of_ram();
    std::erase_if(*tenants,
                  [](const Tenant& it) { return it.used_bytes < kSmallestNeighbourBytes; });
  } else if (const auto card = NvmlDevice::find(device.identity())) {
    tenants = card->tenants();
  }
  if (!tenants) return std::nullopt;
  std::erase_if(*tenants, [](const Tenant& tenant) { return tenant.pid == own_pid(); });
  return largest_by_name(*tenants, most);
}

}  // namespace vramgov
