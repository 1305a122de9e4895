// How a call that is not imitated fails: by name, with its own library's "not supported".
#pragma once

#include <string_view>

namespace vramgov::dryrun {

// Whether a C function of this name belongs to one of NVIDIA's libraries.
bool is_nvidia_call(std::string_view name);

// Reports the call on stderr, the first time, and returns the status for its caller.
int refuse(std::string_view name);

// A function that takes any arguments and refuses the call `name`.
void* refusal_for(std::string_view name);

// A sentence that names the call this thread was refused last. It lives for good.
const char* last_refusal();

}  // namespace vramgov::dryrun
