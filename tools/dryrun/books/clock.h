#pragma once

#include <array>
#include <cstddef>
#include <deque>

#include "dryrun/books/card.h"
#include "dryrun/books/counters.h"
#include "dryrun/books/engine.h"
#include "dryrun/books/stream_order.h"

namespace vramgov::dryrun {

enum class Direction { kToDevice, kToHost };

// What one kernel does. Its time is that of the slowest part.
struct KernelWork {
  double flops = 0;
  Precision precision = Precision::kFloat32;
  double device_bytes = 0;               // read and written
  std::array<double, 2> mapped_bytes{};  // of the host's memory, by Direction
};

// One process's simulated time, in seconds. No real time enters it. Each stream has a timeline, and
// the host has two: the main one, and one for the threads that work beside it.
class Clock {
 public:
  static constexpr double kHostLaunchSeconds = 5e-6;
  static constexpr double kShortestKernelSeconds = 2e-6;
  // The host waits while so many kernels have not ended.
  static constexpr std::size_t kLaunchQueueLength = 1024;

  Clock(const Rates& rates, StreamOrder& streams, Counters& counters)
      : rates_(rates), streams_(streams), counters_(counters) {}

  // These speak of the calling thread's timeline. `set_beside` returns the earlier choice.
  static bool set_beside(bool is_beside);
  double now() { return host(); }
  void wait_until(double seconds);
  void work_on_host(double bytes);

  void launch(StreamId stream, const KernelWork& work);
  // Returns when the copy ends.
  double transfer(StreamId stream, Direction direction, double bytes);

 private:
  struct Device {
    Engine processors;
    std::array<Engine, 2> link;
    std::deque<double> launched;  // when the last kernels end
  };

  double& host();
  double queue(StreamId stream);
  double cross_link(StreamId stream, Direction direction, double start, double bytes);
  double finish(StreamId stream, double end);

  Rates rates_;
  StreamOrder& streams_;
  Counters& counters_;
  std::array<double, 2> hosts_{};
  std::array<Device, kMaxDevices> devices_;
};

}  // namespace vramgov::dryrun
