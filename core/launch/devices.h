// Devices, as people name them.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "memory/device.h"

namespace vramgov {

struct DeviceChoice {
  std::vector<int> cards;  // none for the CPU
  // No index was given. A limit then covers every card, and `cards` has the first.
  bool any_card = false;
};

// "cpu", "cuda", "cuda:1", "1" or "0,1". With no text, CUDA if there is a card and otherwise the
// CPU. Throws InvalidInput if there is no such device.
DeviceChoice choose_devices(const std::optional<std::string>& text);

// For a process without torch.
std::vector<std::unique_ptr<Device>> open_devices(const DeviceChoice& choice);

// The memory of the smallest device that a job may use.
Bytes least_total_bytes(const DeviceChoice& choice);

}  // namespace vramgov
