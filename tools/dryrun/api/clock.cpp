// Our own calls about the simulated clock, for src/vramgov/_dryrun.
#include "dryrun/api/call.h"

namespace vramgov::dryrun {

VRAMGOV_EXPORT double vramgov_dryrun_now() {
  double seconds = 0;
  locked([&](Process& process) { seconds = process.clock().now(); });
  return seconds;
}

VRAMGOV_EXPORT int vramgov_dryrun_wait_until(double seconds) {
  return locked([&](Process& process) { process.clock().wait_until(seconds); });
}

VRAMGOV_EXPORT int vramgov_dryrun_set_beside(int is_beside) {
  return Clock::set_beside(is_beside != 0) ? 1 : 0;
}

VRAMGOV_EXPORT int vramgov_dryrun_spend_on_host(double bytes) {
  return locked([&](Process& process) { process.clock().work_on_host(bytes); });
}

// For a kernel whose launch does not show its arithmetic.
VRAMGOV_EXPORT int vramgov_dryrun_spend_on_device(std::uintptr_t stream, double flops,
                                                  int element_bytes, double bytes) {
  return context_call([&](Process& process) {
    const Precision precision = element_bytes < 4 ? Precision::kFloat16 : Precision::kFloat32;
    process.clock().launch(process.stream(stream), {flops, precision, bytes});
  });
}

}  // namespace vramgov::dryrun
