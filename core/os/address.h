#pragma once

#include <cstdint>

namespace vramgov {

// On the host or on a device.
using Address = std::uintptr_t;

}  // namespace vramgov
