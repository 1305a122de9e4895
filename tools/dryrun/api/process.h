#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <mutex>
#include <optional>
#include <vector>

#include "dryrun/books/card.h"
#include "dryrun/books/copy_engine.h"
#include "dryrun/books/counters.h"
#include "dryrun/books/device_memory.h"
#include "dryrun/books/ledger.h"
#include "dryrun/books/managed_memory.h"
#include "dryrun/books/pinned_memory.h"
#include "dryrun/books/stream_order.h"

namespace vramgov::dryrun {

// A device's primary context, the only kind there is. A CUcontext points to one.
struct Context {
  int ordinal = 0;
  int index = 0;
  int retains = 0;
  bool retained_by_runtime = false;
};

// What a handle of cuBLAS or cuDNN has been set to.
struct LibrarySettings {
  std::uintptr_t stream = 0;
  int math_mode = 0;
};

// All that the libraries know about this process. Hold `mutex` to use it, and call neither
// dlopen nor dlsym meanwhile: a library's constructor calls us with the loader's lock held.
// Methods throw Failure.
class Process {
 public:
  // Never destroyed, since torch frees memory from its own destructors at exit.
  static Process& get();

  const Card& card();
  Ledger& ledger();
  DeviceMemory& memory();
  PinnedMemory& pinned();
  CopyEngine& copies();
  Clock& clock();

  // The stream that a handle names for the calling thread.
  StreamId stream(std::uintptr_t handle) { return streams.resolve(handle, current_ordinal()); }
  void launch_with(const void* library, const KernelWork& work) {
    clock().launch(stream(libraries[library].stream), work);
  }
  // As in CUDA, these wait for the copies that are under way.
  void free(Address start);
  void free_pinned(void* start);
  void unpin(Address start);

  // cuInit. As with the real driver, a child that was forked after it cannot use CUDA.
  void initialise();
  bool initialised() const { return !contexts_.empty() && !forked_; }
  int device_count() const { return static_cast<int>(contexts_.size()); }
  Context& context(int ordinal);
  Context& context(const void* handle);
  int ordinal_of(int index);

  // The first retain charges the context to the card; the last release frees its allocations.
  void retain(Context& context);
  void release(Context& context);

  // The calling thread's stack of contexts; the last is the current one.
  static std::vector<Context*>& stack();
  static void make_current(Context* context);
  // The driver demands a current context.
  static Context& current();
  // The runtime makes one when it first needs it.
  Context& activate(int ordinal);
  Context& activate() { return activate(current_ordinal()); }
  static int current_ordinal() { return stack().empty() ? 0 : stack().back()->ordinal; }

  // A value for a stream, event or descriptor that differs from all before it.
  void* new_handle() { return reinterpret_cast<void*>(last_handle_ += 16); }

  std::mutex mutex;
  ManagedMemory managed;
  StreamOrder streams;
  Counters counters;
  std::map<const void*, LibrarySettings> libraries;  // by handle
  std::uint64_t synchronisations = 0;
  int nvml_users = 0;

 private:
  Process();
  void after_fork_in_child();

  std::optional<Card> card_;
  std::optional<Ledger> ledger_;
  std::optional<DeviceMemory> memory_;
  std::optional<PinnedMemory> pinned_;
  std::optional<Clock> clock_;
  std::optional<CopyEngine> copies_;
  std::vector<Context> contexts_;
  bool forked_ = false;
  // Smaller values name CUDA's default streams.
  std::uintptr_t last_handle_ = 4096;
};

}  // namespace vramgov::dryrun
