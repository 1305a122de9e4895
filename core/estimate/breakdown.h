// What a job's memory holds.
#pragma once

#include <array>
#include <vector>

#include "estimate/trace.h"

namespace vramgov::estimate {

using BytesByKind = std::array<Bytes, kKinds>;

struct LayerWeight {
  int layer = kNoLayer;
  BytesByKind bytes{};  // of each lasting kind, when the job holds most of that kind
  Bytes total_bytes = 0;
};

// All in bytes as requested, without the allocator's rounding.
struct Breakdown {
  Phase peak_phase = Phase::kSetup;
  int peak_pass = 0;
  BytesByKind at_peak{};
  BytesByKind most{};  // each at its own largest
  std::vector<LayerWeight> heaviest_layers;
};

Breakdown break_down(const Trace& trace, std::size_t layer_count);

}  // namespace vramgov::estimate
