// A profiled step, event by event.
#pragma once

#include <cstdint>
#include <vector>

#include "base/units.h"

namespace vramgov::plan {

struct Timeline {
  // The storage of an activation, or one copy of a weight.
  struct Item {
    Bytes bytes = 0;
    int group = -1;  // of a weight
    // The calls whose other arguments, such as a key-value cache, have it. One that is recomputed
    // retains those until its backward pass is over.
    int first_retainer = -1;
    int last_retainer = -1;
  };
  enum class What : std::uint8_t {
    kMark,
    // `which` is a block call.
    kCall,
    kEndOfCall,
    kEndOfForward,
    kBackward,
    // `which` is an item.
    kInput,
    kSaved,
    kDied,
    kFetching,
    kGradient,
    kSpent,  // by the last operator that needs it, though autograd has it until the next mark
  };
  // Bytes are above those at the start of the step, and leave out the copies of weights.
  struct Event {
    What what = What::kMark;
    int which = 0;
    Bytes peak_bytes = 0;  // since the event before
    Bytes now_bytes = 0;
  };

  std::vector<Item> items;
  std::vector<Event> events;
};

}  // namespace vramgov::plan
