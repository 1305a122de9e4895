// Autograd sets the thread's profiler callbacks before and after each node, and torch then rebuilds
// its tables of them, even from nothing to nothing.
#include <array>
#include <mutex>

#include "os/library.h"
#include "torch_abi/torch_hooks.h"

namespace vramgov {
namespace {

// at::RecordFunctionTLS
struct ThreadCallbacks {
  std::array<Address, 3> vector;
  bool is_enabled;

  bool is_empty() const { return vector[0] == vector[1]; }
};

const ThreadCallbacks& (*get_thread_callbacks)();
void (*set_thread_callbacks)(const ThreadCallbacks&);

// Torch looks for changes of the global callbacks at each use.
void set_changed_callbacks(const ThreadCallbacks& next) {
  const ThreadCallbacks& now = get_thread_callbacks();
  if (!next.is_empty() || !now.is_empty() || next.is_enabled != now.is_enabled) {
    set_thread_callbacks(next);
  }
}

}  // namespace

void hook_torch_profiler() {
  static std::once_flag once;
  std::call_once(once, [] {
    const char* setter = "_ZN2at24set_record_function_tls_ERKNS_17RecordFunctionTLSE";
    const auto torch = Library::already_loaded("libtorch_cpu.so");
    if (!torch) return;
    get_thread_callbacks =
        torch->find<const ThreadCallbacks&()>("_ZN2at24get_record_function_tls_Ev");
    set_thread_callbacks = torch->imported<void(const ThreadCallbacks&)>(setter);
    if (get_thread_callbacks && set_thread_callbacks) torch->rebind(setter, set_changed_callbacks);
  });
}

}  // namespace vramgov
