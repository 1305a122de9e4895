// CRC-32C, as in iSCSI and ext4.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "base/units.h"

namespace vramgov::store {

// The checksum of the bytes that `before` covers, followed by `data`.
std::uint32_t checksum(std::span<const std::byte> data, std::uint32_t before = 0);
// Combines the checksums of two consecutive parts.
std::uint32_t joined_checksum(std::uint32_t first, std::uint32_t second, Bytes second_bytes);

}  // namespace vramgov::store
