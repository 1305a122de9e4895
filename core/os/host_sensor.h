// How much RAM this process can have.
#pragma once

#include <deque>
#include <optional>
#include <string>
#include <string_view>

#include "base/units.h"
#include "os/cgroup.h"
#include "os/live_file.h"

namespace vramgov {

// Each figure is the tightest of the machine's and its control groups'.
struct HostReading {
  Bytes total_bytes = 0;
  // Negative in a control group that is over its limit.
  Bytes available_bytes = 0;
  // What other processes would add to `available_bytes` by leaving.
  Bytes neighbour_bytes = 0;
  // This process's resident anonymous and shared memory, where the kernel tells it.
  std::optional<Bytes> own_bytes;
  Bytes keep_free_bytes = 0;
};

Bytes ram_to_keep_free(Bytes total_bytes);

// Not thread-safe.
class HostSensor {
 public:
  // `root` is put before every path.
  explicit HostSensor(const std::string& root = "");

  // Throws Error if /proc/meminfo cannot be read.
  HostReading read();

 private:
  RamPool read_machine();
  Bytes parked_bytes(Bytes unlisted_bytes);

  LiveFile meminfo_;
  LiveFile zoneinfo_;
  LiveFile status_;
  std::deque<Cgroup> cgroups_;
  Bytes parked_bytes_ = 0;
  std::optional<Bytes> unlisted_bytes_;  // when `parked_bytes_` was read
};

}  // namespace vramgov
