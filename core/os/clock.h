#pragma once

#include <chrono>

namespace vramgov {

template <class Clock>
double seconds_on() {
  return std::chrono::duration<double>(Clock::now().time_since_epoch()).count();
}

// Since 1970.
inline double wall_seconds() { return seconds_on<std::chrono::system_clock>(); }
inline double steady_seconds() { return seconds_on<std::chrono::steady_clock>(); }

}  // namespace vramgov
