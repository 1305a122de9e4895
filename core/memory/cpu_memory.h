// The CPU as a device: its heap, and what the host can supply to it.
#pragma once

#include <atomic>
#include <optional>
#include <string>

#include "base/readings.h"
#include "memory/device.h"
#include "memory/host_heap.h"
#include "memory/steady_supply.h"
#include "os/host_sensor.h"

namespace vramgov {

// Thread-safe.
class CpuMemory final : public Device {
 public:
  // The one that serves torch's tensors. Throws Error, with the cause, if it cannot attach.
  static CpuMemory& attach();

  // `root` is put before every path that the sensor reads.
  CpuMemory(Bytes arena_bytes, const std::string& root);
  CpuMemory();

  std::string name() const override { return "cpu"; }
  std::string identity() const override { return name(); }
  Bytes total_bytes() const override { return HostSensor(root_).read().total_bytes; }
  HostHeap& heap() override { return heap_; }
  Sampler& sampler() override { return sampler_; }
  Vacancy vacancy() override;
  Allowance completed(const Allowance& allowance) override;
  void check(const Allowance& allowance) override;

  // Counted. While it is open and idle, the cache gives way to the latest `keep_free_bytes`.
  void open(std::optional<Bytes> keep_free_bytes);
  void close();

 private:
  Supply read(bool background);
  Supply measure(bool background);

  std::string root_;
  HostHeap heap_;
  HostSensor sensor_;
  SteadySupply steady_;
  std::atomic<Bytes> keep_free_bytes_ = -1;  // negative for the sensor's default
  Sampler sampler_;
};

}  // namespace vramgov
