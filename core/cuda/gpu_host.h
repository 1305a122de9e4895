// The RAM beneath the GPUs: this machine's, or under the dry-run GPU that of its imaginary host.
#pragma once

#include <cstddef>
#include <cstdint>

#include "os/host_sensor.h"

namespace vramgov {

// Not thread-safe.
class GpuHost {
 public:
  GpuHost();

  // `pageable_bytes` are those from `map` that are not pinned.
  HostReading read(Bytes pageable_bytes = 0);
  // Null if it is refused. Free it with `unmap`.
  std::byte* map(Bytes size_bytes) const noexcept;

 private:
  HostSensor sensor_;
  int (*read_dry_run_host_)(std::int64_t* total_bytes, std::int64_t* pinned_bytes);
};

}  // namespace vramgov
