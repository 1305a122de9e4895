#include <nanobind/stl/vector.h>

#include "bindings.h"
#include "control/agreement.h"

void vramgov::bindings::bind_ranks(nb::module_& module) {
  nb::enum_<Standing>(module, "Standing")
      .value("fine", Standing::kFine)
      .value("spoiled", Standing::kSpoiled)
      .value("does_not_fit", Standing::kDoesNotFit)
      .value("failed", Standing::kFailed);
  module.attr("EXCHANGED_NUMBERS") = kExchangedNumbers;
  nb::class_<RankReport>(module, "RankReport")
      .def(nb::init<std::int64_t, std::int64_t, int, std::vector<double>>());
  nb::class_<Agreement>(module, "Agreement")
      .def_ro("samples", &Agreement::samples)
      .def_ro("dissenter", &Agreement::dissenter)
      .def_ro("passes", &Agreement::passes)
      .def_ro("totals", &Agreement::totals);
  module.def("agree", agree);
}
