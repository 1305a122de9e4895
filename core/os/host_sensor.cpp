#include "os/host_sensor.h"

#include <unistd.h>

#include <algorithm>
#include <cstdlib>

#include "base/error.h"

namespace vramgov {
namespace {

// A shell and a few daemons are not worth waiting for, and the kernel's counters lag a little.
constexpr Bytes kSmallestNeighbourBytes = 64 * kMiB;
constexpr Bytes kParkedToleranceBytes = 4 * kMiB;

Bytes kib_field(std::string_view text, std::string_view key) {
  return field(text, key).value_or(0) * kKiB;
}

}  // namespace

Bytes ram_to_keep_free(Bytes total_bytes) { return std::clamp(total_bytes / 20, 64 * kMiB, kGiB); }

HostSensor::HostSensor(const std::string& root)
    : meminfo_(root + "/proc/meminfo"),
      zoneinfo_(root + "/proc/zoneinfo"),
      status_(root + "/proc/self/status"),
      cgroups_(find_cgroups(root)) {}

HostReading HostSensor::read() {
  const RamPool machine = read_machine();
  HostReading reading;
  reading.total_bytes = reading.available_bytes = kUnlimited;
  if (const std::string_view status = status_.read(); field(status, "RssAnon:")) {
    reading.own_bytes = kib_field(status, "RssAnon:") + kib_field(status, "RssShmem:");
  }

  Bytes alone_bytes = kUnlimited;
  const auto include = [&](const RamPool& pool) {
    const Bytes others_bytes = pool.held_bytes - reading.own_bytes.value_or(0);
    const Bytes gain_bytes = others_bytes < kSmallestNeighbourBytes ? 0 : others_bytes;
    reading.total_bytes = std::min(reading.total_bytes, pool.total_bytes);
    reading.available_bytes = std::min(reading.available_bytes, pool.available_bytes);
    alone_bytes = std::min(alone_bytes, pool.available_bytes + gain_bytes);
  };
  include(machine);
  for (Cgroup& group : cgroups_) {
    if (const auto pool = group.read(machine.total_bytes)) include(*pool);
  }
  reading.neighbour_bytes = alone_bytes - reading.available_bytes;
  reading.keep_free_bytes = ram_to_keep_free(reading.total_bytes);
  return reading;
}

RamPool HostSensor::read_machine() {
  const std::string_view text = meminfo_.read();
  if (!field(text, "MemTotal:") || !field(text, "MemAvailable:")) {
    throw Error("Cannot tell how much RAM is available: " + meminfo_.path() +
                " is unreadable or lacks MemAvailable. Check that /proc is mounted.");
  }
  const Bytes total_bytes = kib_field(text, "MemTotal:");
  Bytes unlisted_bytes = total_bytes;
  for (const char* key : {"MemFree:", "AnonPages:", "Cached:", "Buffers:", "Slab:"}) {
    unlisted_bytes -= kib_field(text, key);
  }
  return {total_bytes, kib_field(text, "MemAvailable:") + parked_bytes(unlisted_bytes),
          kib_field(text, "AnonPages:") + kib_field(text, "Shmem:")};
}

// Freed pages wait on per-CPU lists, hundreds of MiB of them for many seconds, and meminfo lists
// them nowhere. zoneinfo does, but is long, so it is read only when the unlisted amount has moved.
Bytes HostSensor::parked_bytes(Bytes unlisted_bytes) {
  if (unlisted_bytes_ && std::abs(unlisted_bytes - *unlisted_bytes_) < kParkedToleranceBytes) {
    return parked_bytes_;
  }
  constexpr std::string_view kKey = " count:";
  const std::string_view text = zoneinfo_.read();
  Bytes pages = 0;
  for (auto at = text.find(kKey); at != std::string_view::npos; at = text.find(kKey, at + 1)) {
    pages += leading_number(text.substr(at + kKey.size())).value_or(0);
  }
  unlisted_bytes_ = unlisted_bytes;
  parked_bytes_ = pages * sysconf(_SC_PAGESIZE);
  return parked_bytes_;
}

}  // namespace vramgov
