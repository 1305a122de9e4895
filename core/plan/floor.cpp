#include "plan/floor.h"

namespace vramgov::plan {

WeightsFloor floor_of(const std::vector<Group>& parameters, const Situation& situation) {
  WeightsFloor floor{.staying_bytes = situation.other_bytes};
  Bytes passing_bytes = situation.slice_bytes;
  for (int index = 0; index < std::ssize(parameters); ++index) {
    const Group& one = parameters[index];
    if (!one.is_movable) {
      floor.staying_bytes += one.bytes();
    } else if (one.weight_bytes + one.gradient_bytes > passing_bytes) {
      passing_bytes = one.weight_bytes + one.gradient_bytes;
      floor.parameter = index;
    }
  }
  floor.bytes = floor.staying_bytes + passing_bytes;
  return floor;
}

std::vector<Home> homes_away(const std::vector<Group>& groups, const std::vector<Home>& homes,
                             Bytes lower_room_bytes) {
  std::vector<Home> away;
  for (std::size_t index = 0; index < groups.size(); ++index) {
    const Bytes bytes = homes.at(index) == Home::kDevice ? groups[index].bytes() : 0;
    const bool leaves = groups[index].is_movable && (bytes == 0 || bytes <= lower_room_bytes);
    if (leaves) lower_room_bytes -= bytes;
    away.push_back(leaves ? Home::kStreamed : Home::kDevice);
  }
  return away;
}

}  // namespace vramgov::plan
