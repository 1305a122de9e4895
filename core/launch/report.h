// What `vramgov run` says before and after its job.
#pragma once

#include <string>
#include <vector>

#include "memory/heap.h"

namespace vramgov {

// `where` is "the CPU", "cuda:0" or the like.
std::string describe_limits(const Allowance& allowance, const std::string& where, bool on_cpu);

// Nothing if the device was never used.
std::vector<std::string> describe_use(const Tally& tally, const Allowance& allowance,
                                      const std::string& device);

}  // namespace vramgov
