#pragma once

namespace vramgov::dryrun {

// Preloading gives other libraries the calls that we imitate. This binds every other NVIDIA call
// that they import to a refusal, so that no real library is handed our handles and addresses.
// It is cheap when nothing was loaded since the last time. Do not hold the process's mutex.
void refuse_new_imports() noexcept;

}  // namespace vramgov::dryrun
