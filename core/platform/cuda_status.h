// Results on which the CUDA runtime and the driver agree.
#pragma once

namespace vramgov {

inline constexpr int kSuccess = 0;
inline constexpr int kOutOfMemory = 2;

}  // namespace vramgov
