// Words for memory that is missing.
#pragma once

#include <string>

#include "step/room.h"

namespace vramgov {

struct Shortfall {
  std::string phase;
  int samples = 0;  // in the piece; 0 if the phase has none
  Bytes held_bytes = 0;
  Bytes needed_bytes = 0;    // the held ones included
  bool lower_bound = false;  // whether the true need may be higher
  bool unexplained = false;  // whether it failed although there was room
  int samples_that_fit = 0;  // 0 if none or unknown
};

// "the backward pass of 1 sample needs ..., but the budget is ...".
std::string describe(const Shortfall& shortfall, const Room& room);

// What to try next.
std::string advise(const Shortfall& shortfall, const Room& room, const Policy& policy,
                   const std::string& obstacle);

}  // namespace vramgov
