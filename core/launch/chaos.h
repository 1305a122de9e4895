// A seeded schedule of trouble for a run.
#pragma once

#include <cstdint>

#include "base/units.h"

namespace vramgov {

// The disturbances of one step.
struct Trouble {
  Bytes neighbour_bytes = 0;  // held from its start
  Bytes spike_bytes = 0;      // on top of that
  bool spike_begins = false;  // so it comes only at `moment`
  int budget = -1;            // which of the budgets is in force; -1 if there are none
  bool kills = false;
  double moment = 0;  // as a share of the step's time, from 0 to 1
};

// Each kind of trouble comes once in each window of steps, at a random place in it. A step's
// trouble depends on the seed and the step alone, so a resumed run meets what an unbroken one
// would. Kills also depend on `life`, or a run could never get past one.
struct Chaos {
  Trouble at(std::int64_t step) const;

  std::uint64_t seed = 0;
  std::int64_t window_steps = 1;
  Bytes most_neighbour_bytes = 0;
  Bytes spike_bytes = 0;
  int budgets = 0;
  std::int64_t kill_window_steps = 0;  // 0 for no kills
  std::uint64_t life = 0;
};

// A full GPU refuses an allocation, but when RAM runs out the kernel kills a process. Throws
// InvalidInput if this much is not safe to take.
void check_neighbour_ram(Bytes size_bytes);

}  // namespace vramgov
