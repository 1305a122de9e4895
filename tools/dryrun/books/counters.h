#pragma once

#include <cstdint>

#include "base/units.h"

namespace vramgov::dryrun {

// What one process has done so far. dryrun.py reads the fields in this order.
struct Counters {
  Bytes to_device_bytes = 0;
  Bytes to_host_bytes = 0;
  Bytes pinned_bytes = 0;
  Bytes peak_pinned_bytes = 0;
  Bytes host_work_bytes = 0;
  std::int64_t races = 0;
  double simulated_seconds = 0;
  double kernel_seconds = 0;
  double to_device_seconds = 0;
  double to_host_seconds = 0;
  double host_work_seconds = 0;
};

}  // namespace vramgov::dryrun
