#include "bindings.h"

NB_MODULE(_core, module) {
  using namespace vramgov::bindings;
  // Tracebacks that are alive at exit hold our objects, which is no leak to warn users of.
  nb::set_leak_warnings(false);
  bind_base(module);
  bind_memory(module);
  bind_limits(module);
  bind_run(module);
  bind_store(module);
  bind_control(module);
  bind_ranks(module);
  bind_split(module);
  bind_trimming(module);
  bind_plan(module);
  bind_tiling(module);
  bind_optimizer(module);
  bind_transfer(module);
  bind_estimate(module);
  bind_recording(module);
  bind_journal(module);
  bind_state(module);
}
