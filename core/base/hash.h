#pragma once

#include <cstdint>

namespace vramgov {

// Joins two hashes. Their order counts.
inline std::uint64_t mix(std::uint64_t left, std::uint64_t right) {
  const std::uint64_t product = (left * 0xff51afd7ed558ccdULL + right + 1) * 0x9e3779b97f4a7c15ULL;
  return product ^ (product >> 29U);
}

}  // namespace vramgov
