#pragma once

#include <optional>

#include "base/units.h"

namespace vramgov {

// The user's clamps on what the controller may do.
struct Policy {
  int min_micro_batch = 1;
  std::optional<int> max_micro_batch;
  std::optional<Bytes> keep_free_bytes;  // unset: the device's default
  double max_wait_seconds = 3600;
};

// Throws InvalidInput for clamps that contradict each other.
void validate(const Policy& policy);

}  // namespace vramgov
