// Where tensors wait during a profiled step, which has no plan to tell it.
#pragma once

#include <utility>
#include <vector>

#include "savings/costs.h"

namespace vramgov::plan {

// Whether all weights, gradients and optimizer state can stay on the device for a profiled step.
bool has_room_for_weights(const std::vector<Group>& groups, const Situation& situation);
// Whether offloading them would free so little that a profiled step need not measure it.
bool are_weights_small(const std::vector<Group>& groups, const Situation& situation);

// Activations wait on the device, in host memory, or nowhere, to be recomputed. Pure.
class ProfilingPolicy {
 public:
  // Unless it `prefers_device`, the profiled step is to run in the least device memory.
  ProfilingPolicy(Bytes room_bytes, bool prefers_device, int blocks);

  Bytes room_bytes() const { return room_bytes_; }
  bool prefers_device() const { return prefers_device_; }
  // Whether a copy of this size stays on the device, although host memory may have room.
  bool keeps(Bytes size_bytes, Bytes allocated_bytes) const;
  // Whether the step needs no savings, if the blocks to come each save `block_bytes` and the rest
  // takes `other_bytes` more than is allocated.
  bool is_ample(Bytes block_bytes, Bytes other_bytes, Bytes allocated_bytes) const;
  // Whether tensors should leave before an operator, whose result is taken to be as large as its
  // operands.
  bool is_crowded(Bytes operand_bytes, Bytes allocated_bytes) const;
  // After a block that can be recomputed: whether what it has saved is dropped.
  bool recomputes(Bytes saved_bytes, Bytes allocated_bytes, Bytes lower_room_bytes);
  // After that: whether its input is dropped too, to be made again by the block before it.
  bool remakes_input(Bytes input_bytes, Bytes saved_bytes, Bytes allocated_bytes,
                     Bytes lower_room_bytes);
  // After a block of which `stored_bytes` must wait somewhere, with `twins_left` like it still to
  // come. Returns what those need if neither the device nor host memory can have that, else 0.
  Bytes foresee_lack(Bytes stored_bytes, int twins_left, Bytes lower_room_bytes);

 private:
  Bytes room_bytes_;
  Bytes usable_bytes_;
  bool prefers_device_;
  int blocks_left_;
  int inputs_dropped_ = 0;  // in a row
  std::pair<Bytes, int> last_twin_;
};

}  // namespace vramgov::plan
