// Which function answers to the name of one of NVIDIA's.
#pragma once

#include <string_view>

namespace vramgov::dryrun {

// Our imitation of the call, or null.
void* imitation_of(const char* name);

// Whether the name is NVIDIA's, and the real function must not run.
bool is_intercepted(std::string_view name);

// The imitation or refusal of a driver call, given its name without a version suffix.
void* driver_entry_point(const char* name);

bool is_loaded(const char* library);

}  // namespace vramgov::dryrun
