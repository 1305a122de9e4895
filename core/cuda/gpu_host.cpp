#include "cuda/gpu_host.h"

#include <dlfcn.h>
#include <sys/mman.h>

#include "os/spill_file.h"

namespace vramgov {

GpuHost::GpuHost()
    : read_dry_run_host_(reinterpret_cast<decltype(read_dry_run_host_)>(
          dlsym(RTLD_DEFAULT, "vramgov_dryrun_host"))) {}

HostReading GpuHost::read(Bytes pageable_bytes) {
  HostReading host = sensor_.read();
  std::int64_t total_bytes = 0;
  std::int64_t pinned_bytes = 0;
  if (read_dry_run_host_ == nullptr || read_dry_run_host_(&total_bytes, &pinned_bytes) != 0) {
    return host;
  }
  // The dry-run GPU writes to few of these pages, so the kernel does not count them.
  host.total_bytes = total_bytes;
  host.available_bytes = total_bytes - pinned_bytes - pageable_bytes - host.own_bytes.value_or(0);
  host.neighbour_bytes = 0;
  host.keep_free_bytes = ram_to_keep_free(total_bytes);
  return host;
}

// Shared, since a fork copies private pages that are pinned at once, and data loaders fork. But
// merely reading a shared page takes RAM, which a dry run must not.
std::byte* GpuHost::map(Bytes size_bytes) const noexcept {
  if (read_dry_run_host_ != nullptr) return map_blank(size_bytes);
  void* start =
      mmap(nullptr, size_bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  return start != MAP_FAILED ? static_cast<std::byte*>(start) : nullptr;
}

}  // namespace vramgov
