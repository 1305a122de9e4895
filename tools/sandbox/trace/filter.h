// The seccomp filter, which picks the calls that the supervisor gets to see.
#pragma once

#include <linux/filter.h>

#include <vector>

#include "sandbox/calls/rules.h"

namespace vramgov::sandbox {

std::vector<sock_filter> make_filter(const std::vector<Rule>& rules);

// For this thread and all that descend from it. False, with errno, if the system refuses.
bool install_filter(std::vector<sock_filter> filter);

}  // namespace vramgov::sandbox
