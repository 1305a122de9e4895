#pragma once

#include <nanobind/nanobind.h>

namespace vramgov::bindings {

namespace nb = nanobind;
using WithoutGil = nb::call_guard<nb::gil_scoped_release>;

void bind_base(nb::module_& module);
void bind_memory(nb::module_& module);
void bind_limits(nb::module_& module);
void bind_run(nb::module_& module);
void bind_store(nb::module_& module);
void bind_control(nb::module_& module);
void bind_ranks(nb::module_& module);
void bind_split(nb::module_& module);
void bind_tiling(nb::module_& module);
void bind_trimming(nb::module_& module);
void bind_plan(nb::module_& module);
void bind_optimizer(nb::module_& module);
void bind_transfer(nb::module_& module);
void bind_estimate(nb::module_& module);
void bind_recording(nb::module_& module);
void bind_journal(nb::module_& module);
void bind_state(nb::module_& module);

}  // namespace vramgov::bindings
