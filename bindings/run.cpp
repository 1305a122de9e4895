#include <nanobind/stl/function.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "bindings.h"
#include "launch/chaos.h"
#include "launch/member.h"
#include "launch/restart.h"
#include "launch/run.h"

namespace {

// Arguments and variables need not be UTF-8.
std::vector<std::string> as_texts(const std::vector<nanobind::bytes>& all) {
  std::vector<std::string> texts;
  texts.reserve(all.size());
  for (const nanobind::bytes& each : all) texts.emplace_back(each.c_str(), each.size());
  return texts;
}

}  // namespace

void vramgov::bindings::bind_run(nb::module_& module) {
  using namespace nb::literals;

  nb::class_<DeviceChoice>(module, "DeviceChoice")
      .def_ro("cards", &DeviceChoice::cards)
      .def_ro("any_card", &DeviceChoice::any_card);
  module.def("choose_devices", choose_devices, "text"_a.none());

  nb::class_<Holder>(module, "Holder")
      .def("__init__",
           [](Holder* holder, const DeviceChoice& choice) {
             new (holder) Holder(kAnyJob, open_devices(choice));
           })
      .def("take", &Holder::take, WithoutGil())
      .def(
          "serve", [](Holder& holder, double seconds) { holder.serve(seconds); }, WithoutGil())
      .def("holdings", &Holder::holdings);

  module.attr("SAVED_STATUS") = kSavedStatus;
  module.attr("LOST_CONTEXT_STATUS") = kLostContextStatus;
  nb::class_<Ending>(module, "Ending")
      .def_ro("status", &Ending::status)
      .def_ro("signal", &Ending::signal);
  module.def("end_by_signal", end_by_signal);
  module.def("check_neighbour_ram", check_neighbour_ram);
  nb::class_<Run>(module, "Run")
      .def("__init__",
           [](Run* run, const std::vector<nb::bytes>& command, const DeviceChoice& choice,
              const Allowance& allowance) { new (run) Run(as_texts(command), choice, allowance); })
      .def_prop_ro("terms", [](const Run& run) { return run.terms().text(); })
      .def_prop_ro("board_path", [](const Run& run) { return run.terms().board_path; })
      .def("record_in", [](Run& run, const nb::bytes& run_dir) { run.record_in(run_dir.c_str()); })
      .def("reserve", &Run::reserve, WithoutGil())
      .def("allow_restarts", &Run::allow_restarts, WithoutGil())
      .def("execute", [](Run& run, const std::vector<nb::bytes>& environment) {
        return run.execute(as_texts(environment));
      });

  nb::class_<Member>(module, "Member")
      .def_static("join", &Member::join, nb::rv_policy::reference)
      .def_prop_ro("is_on_cpu", &Member::is_on_cpu)
      .def("enlist", &Member::enlist)
      .def("leave_autopsy", &Member::leave_autopsy)
      .def("note_failure", &Member::note_failure);
}
