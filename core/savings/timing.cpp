#include "savings/timing.h"

#include <algorithm>

namespace vramgov::plan {
namespace {

// Even hidden work has a price, so that nothing is offloaded without need.
constexpr double kLeastExposedShare = 0.1;

double beyond(double seconds, double beside_seconds) {
  return std::max(seconds - beside_seconds, kLeastExposedShare * seconds);
}

// One direction of the link, which may run ahead of the device or lag by a window.
class Lane {
 public:
  explicit Lane(double window_seconds) : window_seconds_(window_seconds) {}

  double stall_seconds(double copy_seconds, double beside_seconds) const {
    return std::max(copy_seconds - beside_seconds - spare_seconds_, 0.0);
  }
  void advance(double copy_seconds, double elapsed_seconds) {
    spare_seconds_ =
        std::clamp(spare_seconds_ + elapsed_seconds - copy_seconds, 0.0, window_seconds_);
  }

 private:
  double window_seconds_;
  double spare_seconds_ = 0;
};

}  // namespace

Pass& Pass::operator+=(const Pass& other) {
  seconds += other.seconds;
  up_bytes += other.up_bytes;
  down_bytes += other.down_bytes;
  stalling_bytes += other.stalling_bytes;
  return *this;
}

CallWork& CallWork::operator+=(const CallWork& other) {
  forward += other.forward;
  backward += other.backward;
  step_read_bytes += other.step_read_bytes;
  step_written_bytes += other.step_written_bytes;
  return *this;
}

double Timing::exposed_seconds(const Pass& pass, double beside_seconds) const {
  const double stalling_seconds = pass.stalling_bytes / link_;
  if (window_bytes_ == 0) return stalling_seconds + (pass.up_bytes + pass.down_bytes) / link_;
  return stalling_seconds +
         beyond(std::max(pass.up_bytes, pass.down_bytes) / link_, beside_seconds);
}

double Timing::slices_seconds(const CallWork& work) const {
  return exposed_seconds({.up_bytes = work.step_read_bytes, .down_bytes = work.step_written_bytes},
                         0);
}

double Timing::host_seconds(const CallWork& work) const {
  return (work.step_read_bytes + work.step_written_bytes) / host_;
}

// In the backward pass, activations and weights share the way up.
double Timing::price(const CallWork& added, const CallWork& plain) const {
  double step_seconds = slices_seconds(added);
  if (host_ > 0) {
    step_seconds = std::min(step_seconds, beyond(host_seconds(added), plain.forward.seconds));
  }
  return added.device_seconds() + step_seconds +
         exposed_seconds(added.forward, plain.forward.seconds) +
         exposed_seconds(added.backward, (plain.backward.seconds + added.backward.seconds) / 2);
}

double Timing::passes_seconds(std::span<const CallWork> calls, bool steps_on_host) const {
  Lane up(window_bytes_ / link_);
  Lane down = up;
  double now = 0;
  const auto run = [&](const Pass& pass, double ready) {
    const double up_seconds = pass.up_bytes / link_;
    const double down_seconds = pass.down_bytes / link_;
    const double busy = pass.seconds + pass.stalling_bytes / link_;
    const double stall = window_bytes_ == 0 ? up_seconds + down_seconds
                                            : std::max(up.stall_seconds(up_seconds, pass.seconds),
                                                       down.stall_seconds(down_seconds, busy));
    const double end = std::max(now + stall, ready) + busy;
    up.advance(up_seconds, end - now);
    down.advance(down_seconds, end - now);
    now = end;
  };
  double stepped = 0;
  for (const CallWork& call : calls) {
    if (steps_on_host) stepped += host_seconds(call);
    run(call.forward, stepped);
  }
  for (auto call = calls.rbegin(); call != calls.rend(); ++call) run(call->backward, 0);
  return now;
}

Timing::Step Timing::step(std::span<const CallWork> calls) const {
  CallWork all;
  for (const CallWork& call : calls) all += call;
  const Step in_slices{passes_seconds(calls, false) + slices_seconds(all), false};
  if (host_ <= 0 || all.step_read_bytes == 0) return in_slices;
  const Step on_host{passes_seconds(calls, true), true};
  return on_host.seconds <= in_slices.seconds ? on_host : in_slices;
}

}  // namespace vramgov::plan
