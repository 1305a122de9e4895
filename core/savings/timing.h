// How long a step takes, when its copies and the host's work run beside its arithmetic.
#pragma once

#include <span>

#include "base/units.h"

namespace vramgov::plan {

struct Pass {
  double seconds = 0;  // on the device
  double up_bytes = 0;
  double down_bytes = 0;
  double stalling_bytes = 0;  // that the device waits for, in either direction

  Pass& operator+=(const Pass& other);
};

// Of one block call in a step, or what a saving adds to that.
struct CallWork {
  Pass forward = {};   // NOLINT(readability-redundant-member-init): GCC warns without it
  Pass backward = {};  // NOLINT(readability-redundant-member-init)
  // What the optimizer reads and writes in host memory.
  double step_read_bytes = 0;
  double step_written_bytes = 0;

  CallWork& operator+=(const CallWork& other);
  double device_seconds() const { return forward.seconds + backward.seconds; }
};

class Timing {
 public:
  // With no window nothing overlaps. With no rate for the host, it cannot take the step.
  Timing(double link_bytes_per_second, double host_bytes_per_second, Bytes window_bytes)
      : link_(link_bytes_per_second), host_(host_bytes_per_second), window_bytes_(window_bytes) {}

  // Roughly what `added` costs a call, if its copies may hide behind `plain`. The solver adds these
  // up.
  double price(const CallWork& added, const CallWork& plain) const;

  struct Step {
    double seconds = 0;
    bool is_on_host = false;  // the optimizer's work, beside the next forward pass
  };
  // With the faster place for the optimizer's work.
  Step step(std::span<const CallWork> calls) const;

 private:
  double exposed_seconds(const Pass& pass, double beside_seconds) const;
  double slices_seconds(const CallWork& work) const;
  double host_seconds(const CallWork& work) const;
  double passes_seconds(std::span<const CallWork> calls, bool steps_on_host) const;

  double link_;
  double host_;
  Bytes window_bytes_;
};

}  // namespace vramgov::plan
