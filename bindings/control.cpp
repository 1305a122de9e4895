#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "bindings.h"
#include "step/controller.h"
#include "step/escalation.h"
#include "step/homing.h"

namespace vramgov::bindings {
namespace {

using namespace nb::literals;

void bind_work(nb::module_& module) {
  module.attr("PIECES_PER_WIDE_SUM") = kPiecesPerWideSum;
  nb::class_<PaddedAxis>(module, "PaddedAxis").def(nb::init<int, std::int64_t, std::vector<int>>());
  nb::class_<Work>(module, "Work")
      .def(nb::init<>())
      .def_rw("samples", &Work::samples)
      .def_rw("elements_per_sample", &Work::elements_per_sample)
      .def_rw("axes", &Work::axes)
      .def_rw("may_split", &Work::may_split)
      .def_rw("fewest_samples", &Work::fewest_samples)
      .def_rw("even_pieces", &Work::even_pieces)
      .def_rw("on_gpu", &Work::on_gpu)
      .def_rw("parameters", &Work::parameters)
      .def_rw("parameter_tensors", &Work::parameter_tensors)
      .def_rw("gradient_bytes", &Work::gradient_bytes)
      .def_rw("wide_sum_bytes", &Work::wide_sum_bytes);
  nb::class_<Shape>(module, "Shape").def(nb::init<int, std::int64_t, bool>());
  nb::class_<Piece>(module, "Piece")
      .def_ro("begin", &Piece::begin)
      .def_ro("end", &Piece::end)
      .def_ro("widths", &Piece::widths);
  nb::class_<Plan>(module, "Plan")
      .def_ro("order", &Plan::order)
      .def_ro("pieces", &Plan::pieces)
      .def_prop_ro("is_whole", &Plan::is_whole);
}

void bind_escalation(nb::module_& module) {
  nb::enum_<Move>(module, "Move")
      .value("run", Move::kRun)
      .value("plan", Move::kPlan)
      .value("tighten", Move::kTighten)
      .value("leave", Move::kLeave)
      .value("refuse", Move::kRefuse);
  nb::enum_<Planned>(module, "Planned")
      .value("nothing", Planned::kNothing)
      .value("no_fit", Planned::kNoFit)
      .value("same", Planned::kSame)
      .value("other", Planned::kOther);
  nb::class_<Escalation>(module, "Escalation")
      .def(nb::init<bool, bool>())
      .def("begin", &Escalation::begin)
      .def("fell_short", &Escalation::fell_short)
      .def("planned", &Escalation::planned)
      .def_static("tightened", &Escalation::tightened)
      .def("left", &Escalation::left)
      .def("claim_survey", &Escalation::claim_survey)
      .def_prop_ro("reports_shortage", &Escalation::reports_shortage)
      .def_prop_ro("reports_relief", &Escalation::reports_relief);
}

}  // namespace

void bind_control(nb::module_& module) {
  bind_work(module);
  bind_escalation(module);
  nb::class_<Policy>(module, "Policy")
      .def(nb::init<int, std::optional<int>, std::optional<Bytes>, double>(), "min_micro_batch"_a,
           "max_micro_batch"_a.none(), "keep_free_bytes"_a.none(), "max_wait_seconds"_a)
      .def_ro("min_micro_batch", &Policy::min_micro_batch)
      .def_ro("max_micro_batch", &Policy::max_micro_batch)
      .def_ro("keep_free_bytes", &Policy::keep_free_bytes)
      .def("validate", validate);
  nb::class_<Room>(module, "Room")
      .def_ro("ceiling_bytes", &Room::ceiling_bytes)
      .def_rw("calm_bytes", &Room::calm_bytes)
      .def_rw("now_bytes", &Room::now_bytes)
      .def_prop_ro("on_device_bytes", &Room::on_device_bytes);
  nb::class_<Homing>(module, "Homing").def(nb::init<>()).def("is_due", &Homing::is_due);
  nb::class_<RoomGauge>(module, "RoomGauge")
      .def(nb::init<const Policy&>())
      .def("set_policy", &RoomGauge::set_policy)
      .def("leave_room_for_nccl", &RoomGauge::leave_room_for_nccl)
      .def("read", &RoomGauge::read)
      .def("cap", &RoomGauge::cap);
  nb::class_<Decision>(module, "Decision")
      .def_ro("plan", &Decision::plan)
      .def_ro("wait_seconds", &Decision::wait_seconds)
      .def_ro("reason", &Decision::reason);
  nb::class_<Controller>(module, "Controller")
      .def(nb::init<const Policy&>())
      .def("set_policy", &Controller::set_policy)
      .def("limit_samples", &Controller::limit_samples)
      .def("begin_step", &Controller::begin_step)
      .def("decide", &Controller::decide)
      .def("holds_up_collective", &Controller::holds_up_collective)
      .def("spread", &Controller::spread)
      .def("succeeded", &Controller::succeeded)
      .def("failed", &Controller::failed)
      .def("spilled", &Controller::spilled)
      .def("rule_out", &Controller::rule_out)
      .def("forget_shortfall", &Controller::forget_shortfall)
      .def("lacks", &Controller::lacks);
  module.def("endangers_collective", endangers_collective);
}

}  // namespace vramgov::bindings
