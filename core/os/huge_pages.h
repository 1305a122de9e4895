#pragma once

#include <cstddef>

#include "base/units.h"

namespace vramgov {

// A hint for a mapping, of a file too. Where the kernel cannot follow it, nothing changes.
void prefer_huge_pages(std::byte* start, Bytes size_bytes) noexcept;

}  // namespace vramgov
