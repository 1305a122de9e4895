// Managed memory, in the runtime and the driver.
#include "dryrun/api/call.h"

namespace vramgov::dryrun {
namespace {

constexpr unsigned kAttachGlobal = 1;
constexpr unsigned kAttachHost = 2;

void allocate_managed(Process& process, Address* start, std::size_t bytes, unsigned flags) {
  require(start != nullptr && (flags == kAttachGlobal || flags == kAttachHost));
  *start = process.managed.allocate(Process::current().ordinal, bytes);
}

void require_managed(const Process& process, Address start, std::size_t bytes) {
  require(process.managed.find(start, bytes) != nullptr);
}

}  // namespace

VRAMGOV_EXPORT int cudaMallocManaged(Address* start, std::size_t bytes, unsigned flags) {
  return context_call([&](Process& process) { allocate_managed(process, start, bytes, flags); });
}

VRAMGOV_EXPORT int cuMemAllocManaged(Address* start, std::size_t bytes, unsigned flags) {
  return driver_call([&](Process& process) { allocate_managed(process, start, bytes, flags); });
}

// Hints move nothing. Their further arguments differ between CUDA 12 and 13 under the same name.
#define VRAMGOV_HINT(name, call)                                                    \
  VRAMGOV_EXPORT int name(Address start, std::size_t bytes) {                       \
    return call([&](Process& process) { require_managed(process, start, bytes); }); \
  }

VRAMGOV_HINT(cudaMemAdvise, context_call)
VRAMGOV_HINT(cudaMemAdvise_v2, context_call)
VRAMGOV_HINT(cudaMemPrefetchAsync, context_call)
VRAMGOV_HINT(cudaMemPrefetchAsync_v2, context_call)
VRAMGOV_HINT(cuMemAdvise, driver_call)
VRAMGOV_HINT(cuMemAdvise_v2, driver_call)
VRAMGOV_HINT(cuMemPrefetchAsync, driver_call)
VRAMGOV_HINT(cuMemPrefetchAsync_v2, driver_call)

}  // namespace vramgov::dryrun
