// What we use of nvml.h, which the build does without. tests/test_headers.py compares the two.
#pragma once

#include <cstdint>

namespace vramgov {

inline constexpr int kNvmlSuccess = 0;
inline constexpr int kNvmlInsufficientSize = 7;
inline constexpr std::uint64_t kNvmlNotAvailable = ~std::uint64_t{0};
inline constexpr unsigned kNvmlTextBytes = 96;

// nvmlMemory_t
struct NvmlMemory {
  std::uint64_t total;
  std::uint64_t free;
  std::uint64_t used;
};

// nvmlMemory_v2_t
struct NvmlMemoryDetails {
  unsigned version = sizeof(NvmlMemoryDetails) | 2U << 24U;
  std::uint64_t total = 0;
  std::uint64_t reserved = 0;  // by the driver and the firmware
  std::uint64_t free = 0;
  std::uint64_t used = 0;
};

// nvmlProcessInfo_v1_t
struct NvmlProcess {
  unsigned pid;
  std::uint64_t used;
};

// nvmlProcessInfo_v2_t, which the _v3 queries fill.
struct NvmlInstanceProcess {
  unsigned pid;
  std::uint64_t used;
  unsigned gpu_instance;
  unsigned compute_instance;
};

}  // namespace vramgov
