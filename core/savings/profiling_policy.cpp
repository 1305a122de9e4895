#include "savings/profiling_policy.h"

#include <algorithm>

namespace vramgov::plan {
namespace {

// One step is not worth pinning more for, where recomputing serves.
constexpr Bytes kMostOffloadedBytes = 2 * kGiB;

// The rest is for fragments, and for libraries that do not ask torch.
Bytes usable_part(Bytes room_bytes) { return room_bytes - room_bytes / 8; }

}  // namespace

bool has_room_for_weights(const std::vector<Group>& groups, const Situation& situation) {
  Bytes bytes = situation.other_bytes + situation.slice_bytes;
  for (const Group& group : groups) bytes += group.bytes();
  return bytes <= usable_part(situation.room_bytes);
}

bool are_weights_small(const std::vector<Group>& groups, const Situation& situation) {
  Bytes bytes = 0;
  for (const Group& group : groups) bytes += group.bytes();
  return bytes <= (situation.room_bytes - situation.other_bytes) / 8;
}

ProfilingPolicy::ProfilingPolicy(Bytes room_bytes, bool prefers_device, int blocks)
    : room_bytes_(room_bytes),
      usable_bytes_(usable_part(room_bytes)),
      prefers_device_(prefers_device),
      blocks_left_(blocks) {}

bool ProfilingPolicy::keeps(Bytes size_bytes, Bytes allocated_bytes) const {
  return prefers_device_ && allocated_bytes + size_bytes <= usable_bytes_;
}

bool ProfilingPolicy::is_ample(Bytes block_bytes, Bytes other_bytes, Bytes allocated_bytes) const {
  const Bytes coming_bytes = block_bytes * std::max(blocks_left_, 1) + other_bytes;
  return prefers_device_ && coming_bytes <= (usable_bytes_ - allocated_bytes) / 4;
}

bool ProfilingPolicy::is_crowded(Bytes operand_bytes, Bytes allocated_bytes) const {
  return allocated_bytes + operand_bytes > usable_bytes_;
}

// The blocks to come are taken to be like this one.
bool ProfilingPolicy::recomputes(Bytes saved_bytes, Bytes allocated_bytes, Bytes lower_room_bytes) {
  const Bytes spare_bytes = prefers_device_ ? usable_bytes_ - allocated_bytes
                                            : std::min(lower_room_bytes / 2, kMostOffloadedBytes);
  return saved_bytes * std::max(blocks_left_--, 1) > spare_bytes;
}

// The device must keep room for a block's backward pass.
bool ProfilingPolicy::remakes_input(Bytes input_bytes, Bytes saved_bytes, Bytes allocated_bytes,
                                    Bytes lower_room_bytes) {
  const Bytes device_bytes = (usable_bytes_ - allocated_bytes - 2 * saved_bytes) / 2;
  const Bytes room_bytes = std::max<Bytes>(device_bytes, 0) + std::max<Bytes>(lower_room_bytes, 0);
  const Bytes stored = std::max<Bytes>(room_bytes / input_bytes, 0);
  const bool is_due = stored * (inputs_dropped_ + 1) >= std::max(blocks_left_, 0) ||
                      inputs_dropped_ + 1 == kLongestInputStride;
  inputs_dropped_ = is_due ? 0 : inputs_dropped_ + 1;
  return !is_due;
}

// Only once two twins in a row have stored the same, since tokens may get fewer on their way.
Bytes ProfilingPolicy::foresee_lack(Bytes stored_bytes, int twins_left, Bytes lower_room_bytes) {
  const auto before = std::exchange(last_twin_, {stored_bytes, twins_left});
  const Bytes coming_bytes = stored_bytes * twins_left;
  const bool repeats = before == std::pair(stored_bytes, twins_left + 1);
  return repeats && coming_bytes > room_bytes_ + lower_room_bytes ? coming_bytes : 0;
}

}  // namespace vramgov::plan
