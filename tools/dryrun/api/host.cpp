// Our own calls about the card's host. None of them needs a context.
#include "dryrun/api/call.h"

namespace vramgov::dryrun {

// `pinned_bytes` is of all the card's processes.
VRAMGOV_EXPORT int vramgov_dryrun_host(Bytes* total_bytes, Bytes* pinned_bytes) {
  return locked([&](Process& process) {
    put(total_bytes, process.card().host_bytes);
    put(pinned_bytes, process.ledger().used_bytes(Ledger::kHost));
  });
}

// Charges work on host memory in place of doing it. Returns 1 if it races with a copy.
VRAMGOV_EXPORT int vramgov_dryrun_host_work(const void* start, std::size_t bytes, int writes) {
  bool races = false;
  locked([&](Process& process) {
    process.counters.host_work_bytes += static_cast<Bytes>(bytes);
    races = process.copies().pending().check_host_access(address(start), bytes, writes != 0);
  });
  return races ? 1 : 0;
}

// Makes private memory read as zeros, which takes no RAM.
VRAMGOV_EXPORT void vramgov_dryrun_blank(Address start, std::size_t bytes) {
  ManagedMemory::fill(start, std::byte{0}, bytes);
}

// Gives the true result of the copy that was just made to `to`. It arrives when that copy does.
VRAMGOV_EXPORT int vramgov_dryrun_deliver(void* to, const std::byte* from, std::size_t bytes) {
  return locked([&](Process& process) {
    require(bytes == 0 || (to != nullptr && from != nullptr));
    process.copies().pending().deliver(address(to), {from, bytes});
  });
}

VRAMGOV_EXPORT int vramgov_dryrun_counters(Counters* out) {
  return locked([&](Process& process) {
    put(out, process.counters);
    out->pinned_bytes = process.ledger().own_pinned_bytes();
    out->peak_pinned_bytes = process.ledger().peak_pinned_bytes();
    out->races = process.copies().pending().races();
  });
}

}  // namespace vramgov::dryrun
