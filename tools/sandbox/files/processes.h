// What /proc says of the sandbox's processes.
#pragma once

#include <sys/types.h>

#include <string>
#include <string_view>

namespace vramgov::sandbox {

// For example /proc/12/cwd.
std::string proc_path(pid_t thread, std::string_view entry);

// The link to what `descriptor` stands for, which may be AT_FDCWD.
std::string descriptor_link(pid_t thread, int descriptor);

// Zero if the thread is gone.
pid_t process_of(pid_t thread);

// Whether `thread` descends from this process. Orphans do too, as the supervisor adopts them.
bool is_inside(pid_t thread);

}  // namespace vramgov::sandbox
