#include "step/parking.h"

#include "bindings.h"

void vramgov::bindings::bind_parking(nb::module_& module) {
  nb::class_<Parking>(module, "Parking")
      .def(nb::init<>())
      .def("must_leave", &Parking::must_leave)
      .def_static("may_return", &Parking::may_return)
      .def_static("outputs_must_leave", &Parking::outputs_must_leave)
      .def("ran", &Parking::ran);
}
