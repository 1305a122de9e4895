#include "dryrun/linking/symbols.h"

#include <dlfcn.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <string>

#include "dryrun/api/call.h"
#include "dryrun/linking/imports.h"
#include "dryrun/linking/refusal.h"

namespace vramgov::dryrun {
namespace {

// Without noexcept, a call through it could not be a tail call.
using Dlsym = void* (*)(void*, const char*) noexcept;

// These take no handle and use no device, and torch compares their answers with its own build.
constexpr std::array<std::string_view, 7> kVersionQueries = {
    "cudaRuntimeGetVersion", "cublasLtGetVersion", "cudnnGetCudartVersion", "cudnnGetProperty",
    "cudnnGetVersion",       "ncclGetVersion",     "nvrtcVersion"};

// Preloaded allocators and sanitizers call dlsym before anything is set up, so this takes no lock
// and no memory.
Dlsym real_dlsym() {
  static constinit std::atomic<Dlsym> real = nullptr;
  for (const char* version : {"GLIBC_2.34", "GLIBC_2.17", "GLIBC_2.2.5"}) {
    if (real == nullptr) real = reinterpret_cast<Dlsym>(dlvsym(RTLD_NEXT, "dlsym", version));
  }
  return real;
}

void* own_handle() {
  static constinit std::atomic<void*> handle = nullptr;
  Dl_info info{};
  if (handle == nullptr && dladdr(reinterpret_cast<void*>(own_handle), &info) != 0) {
    handle = dlopen(info.dli_fname, RTLD_LAZY | RTLD_NOLOAD);
  }
  return handle;
}

// Null leaves the look-up to the loader.
[[gnu::noinline]] void* intercept(void* handle, const char* name) noexcept {
  if (handle == RTLD_NEXT) return nullptr;
  // Python looks up a module's entry right after it has loaded the module and all that it needs.
  if (handle != RTLD_DEFAULT) refuse_new_imports();
  if (!is_intercepted(name)) return nullptr;
  // Our driver and NVML answer to every name, and so does the global scope that they are part of.
  // Other libraries keep saying what they lack.
  const bool ours = real_dlsym()(handle, "vramgov_dryrun_stand_in") != nullptr;
  if (!ours && real_dlsym()(handle, name) == nullptr) return nullptr;
  void* function = imitation_of(name);
  return function != nullptr ? function : refusal_for(name);
}

}  // namespace

void* imitation_of(const char* name) {
  void* function = real_dlsym()(own_handle(), name);
  // Otherwise the caller of a look-up that succeeds would find our failed one.
  if (function == nullptr) dlerror();
  return function;
}

bool is_intercepted(std::string_view name) {
  return is_nvidia_call(name) &&
         std::find(kVersionQueries.begin(), kVersionQueries.end(), name) == kVersionQueries.end();
}

void* driver_entry_point(const char* name) {
  for (const char* suffix : {"_v2", ""}) {
    if (void* function = imitation_of((std::string(name) + suffix).c_str())) return function;
  }
  return refusal_for(name);
}

bool is_loaded(const char* library) {
  void* handle = dlopen(library, RTLD_LAZY | RTLD_NOLOAD);
  if (handle == nullptr) {
    dlerror();
    return false;
  }
  dlclose(handle);
  return true;
}

}  // namespace vramgov::dryrun

// A look-up through a handle passes over preloaded libraries, so it has to be caught here.
VRAMGOV_EXPORT void* dlsym(void* handle, const char* name) noexcept {
  if (void* function = vramgov::dryrun::intercept(handle, name)) return function;
  // This must be a tail call: the loader takes the scope of RTLD_NEXT and RTLD_DEFAULT from the
  // return address. CMakeLists.txt sees to that.
  return vramgov::dryrun::real_dlsym()(handle, name);
}
