// Before 3.14, a Python that is shutting down ends any thread that asks for its lock. Torch's
// autograd thread asks from a destructor as it lets go of the last backward pass, and ending it
// there aborts the process. Without kernels to wait for, a script often gets to its end that soon.
#include <dlfcn.h>
#include <pthread.h>
#include <unistd.h>

#include <array>
#include <string_view>

#include "dryrun/api/call.h"

// Such a thread sleeps instead, as it does from Python 3.14 on.
VRAMGOV_EXPORT void pthread_exit(void* result) {
  std::array<char, 16> name{};
  pthread_getname_np(pthread_self(), name.data(), name.size());
  while (std::string_view(name.data()).starts_with("pt_autograd_")) pause();
  reinterpret_cast<void (*)(void*)>(dlsym(RTLD_NEXT, "pthread_exit"))(result);
  __builtin_unreachable();
}
