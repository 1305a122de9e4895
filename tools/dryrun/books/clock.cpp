#include "dryrun/books/clock.h"

#include <algorithm>
#include <utility>

namespace vramgov::dryrun {
namespace {

thread_local bool works_beside = false;

}  // namespace

bool Clock::set_beside(bool is_beside) { return std::exchange(works_beside, is_beside); }

double& Clock::host() { return hosts_[works_beside ? 1 : 0]; }

void Clock::wait_until(double seconds) {
  host() = std::max(host(), seconds);
  counters_.simulated_seconds = std::max(counters_.simulated_seconds, seconds);
}

void Clock::work_on_host(double bytes) {
  const double seconds = bytes / rates_.host_bytes_per_second;
  counters_.host_work_seconds += seconds;
  wait_until(now() + seconds);
}

void Clock::launch(StreamId stream, const KernelWork& work) {
  Device& device = devices_[streams_.ordinal(stream)];
  if (device.launched.size() == kLaunchQueueLength) {
    wait_until(device.launched.front());
    device.launched.pop_front();
  }
  const double start = queue(stream);
  const double seconds =
      std::max({work.flops / rates_.flops_per_second[static_cast<int>(work.precision)],
                work.device_bytes / rates_.memory_bytes_per_second, kShortestKernelSeconds});
  counters_.kernel_seconds += seconds;
  double end = device.processors.run(start, seconds);
  for (const Direction direction : {Direction::kToDevice, Direction::kToHost}) {
    if (const double bytes = work.mapped_bytes[static_cast<int>(direction)]; bytes > 0) {
      end = std::max(end, cross_link(stream, direction, start, bytes));
    }
  }
  device.launched.push_back(finish(stream, end));
}

double Clock::transfer(StreamId stream, Direction direction, double bytes) {
  return finish(stream, cross_link(stream, direction, queue(stream), bytes));
}

// Returns when the work can start.
double Clock::queue(StreamId stream) {
  wait_until(now() + kHostLaunchSeconds);
  return std::max(now(), streams_.enqueue(stream).seconds);
}

double Clock::cross_link(StreamId stream, Direction direction, double start, double bytes) {
  const bool is_upload = direction == Direction::kToDevice;
  const double seconds = bytes / rates_.link_bytes_per_second;
  (is_upload ? counters_.to_device_bytes : counters_.to_host_bytes) += static_cast<Bytes>(bytes);
  (is_upload ? counters_.to_device_seconds : counters_.to_host_seconds) += seconds;
  return devices_[streams_.ordinal(stream)].link[static_cast<int>(direction)].run(start, seconds);
}

double Clock::finish(StreamId stream, double end) {
  counters_.simulated_seconds = std::max(counters_.simulated_seconds, end);
  return streams_.enqueue(stream).seconds = end;
}

}  // namespace vramgov::dryrun
