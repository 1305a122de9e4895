#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "bindings.h"
#include "savings/tensor_slices.h"
#include "split/parameter_flow.h"

namespace vramgov::bindings {

void bind_optimizer(nb::module_& module) {
  nb::class_<StepOperand>(module, "StepOperand").def(nb::init<std::uint64_t, std::string, bool>());
  nb::class_<StepOperator>(module, "StepOperator")
      .def(nb::init<std::string, std::int64_t, bool, std::vector<StepOperand>>());
  nb::class_<ParameterFlow>(module, "ParameterFlow")
      .def(nb::init<>())
      .def_ro_static("SHARED", &ParameterFlow::kShared)
      .def("own", &ParameterFlow::own)
      .def("begin_call", &ParameterFlow::begin_call)
      .def("writes_outside", &ParameterFlow::writes_outside)
      .def("apply", &ParameterFlow::apply)
      .def("read", &ParameterFlow::read)
      .def("finish", &ParameterFlow::finish)
      .def("owner_of", &ParameterFlow::owner_of)
      .def("was_written", &ParameterFlow::was_written)
      .def("source_of", &ParameterFlow::source_of)
      .def_prop_ro("turns", &ParameterFlow::turns)
      .def_prop_ro("obstacle", &ParameterFlow::obstacle)
      .def("difference_from", &ParameterFlow::difference_from);
  nb::class_<plan::TensorSlice>(module, "TensorSlice")
      .def_ro("parameters", &plan::TensorSlice::parameters)
      .def_ro("is_prefetched", &plan::TensorSlice::is_prefetched);
  module.def("tensor_slices", plan::tensor_slices);
}

}  // namespace vramgov::bindings
