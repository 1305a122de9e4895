// The peak that a plan will reach. The solver's figure is a bound: it has both transfer windows
// full at every moment, and all of a block's weights beside its worst activations.
#pragma once

#include <span>

#include "savings/plan.h"
#include "savings/profile.h"

namespace vramgov::plan {

// Goes through the profile's timeline as the step would run, with the schedule that it would use.
// `beside_bytes` is what the timeline does not show, in each call's forward and then backward
// pass, as a `Problem` orders them. With `accumulates`, that includes the gradients.
Bytes forecast_peak(const Profile& profile, const Savings& savings,
                    std::span<const Bytes> beside_bytes, bool accumulates);

}  // namespace vramgov::plan
