// What the card is like. Every process reads it from the environment that dryrun.py writes.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "base/units.h"

namespace vramgov::dryrun {

inline constexpr int kMaxDevices = 16;
inline constexpr int kDriverVersion = 13020;
inline constexpr const char* kDeviceName = "vramgov dry-run GPU";

using Uuid = std::array<std::uint8_t, 16>;

enum class Precision { kFloat16, kTensorFloat32, kFloat32, kFloat64 };

struct Rates {
  std::array<double, 4> flops_per_second{};  // by Precision
  double memory_bytes_per_second = 0;
  double link_bytes_per_second = 0;  // in each direction
  double host_bytes_per_second = 0;
};

// A device is named by its `index` on the card, as in NVML, or by its `ordinal` among those that
// CUDA_VISIBLE_DEVICES shows, as in CUDA.
struct Card {
  Bytes memory_bytes = 0;
  Bytes context_bytes = 0;
  Bytes host_bytes = 0;
  Bytes pinned_limit_bytes = 0;
  int count = 0;
  int major = 0;
  int minor = 0;
  bool foreign_pids = false;
  bool nvml_denied = false;
  // What an older driver, or WSL2's, may be without.
  bool lacks_virtual_memory = false;
  bool lacks_host_pages = false;
  bool lacks_sharing = false;
  Rates rates;
  std::string ledger_path;

  // Nothing if the environment describes no card.
  static std::optional<Card> from_environment();

  static Uuid uuid(int index);
  // "GPU-xxxxxxxx-xxxx-xxxx-xxxx-xxxxxxxxxxxx"
  static std::string uuid_text(int index);
  static int pci_bus(int index) { return index + 1; }
  static std::string pci_text(int index);

  // The index of each ordinal, given the value of CUDA_VISIBLE_DEVICES or null.
  std::vector<int> visible(const char* setting) const;
};

}  // namespace vramgov::dryrun
