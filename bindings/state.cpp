#include <nanobind/stl/vector.h>

#include <array>

#include "bindings.h"
#include "state/call_hook.h"
#include "state/walk.h"

namespace vramgov::bindings {
namespace {

// A walk holds the user's objects, which may hold the walk.
int traverse_walk(PyObject* self, visitproc visit, void* arg) {
  Py_VISIT(Py_TYPE(self));
  return nb::inst_ready(self) ? nb::inst_ptr<state::Walk>(self)->traverse(visit, arg) : 0;
}

int clear_walk(PyObject* self) {
  if (nb::inst_ready(self)) {
    nb::inst_ptr<state::Walk>(self)->clear();
  }
  return 0;
}

}  // namespace

void bind_state(nb::module_& module) {
  using namespace state;
  using state::Level;  // and not the core's
  nb::enum_<Level>(module, "ReachLevel", nb::is_arithmetic())
      .value("ignored", Level::ignored)
      .value("appended", Level::appended)
      .value("unnamed", Level::unnamed)
      .value("named", Level::named)
      .value("user", Level::user);
  nb::enum_<Kind>(module, "RecordKind")
      .value("dict", Kind::dict)
      .value("sequence", Kind::sequence)
      .value("attributes", Kind::attributes)
      .value("class_attributes", Kind::class_attributes)
      .value("parts", Kind::parts)
      .value("tensor", Kind::tensor)
      .value("cell", Kind::cell)
      .value("global_name", Kind::global)
      .value("links", Kind::links);
  nb::enum_<Verdict>(module, "CallVerdict")
      .value("harmless", Verdict::harmless)
      .value("muted", Verdict::muted)
      .value("ask_again", Verdict::ask_again)
      .value("muted_once", Verdict::muted_once);

  nb::class_<Names>(module, "UsedNames")
      .def(nb::init<>())
      .def("add", &Names::raise)
      .def("ignore", &Names::ignore)
      .def_rw("generation", &Names::generation);

  static const std::array<PyType_Slot, 3> slots{
      {{Py_tp_traverse, reinterpret_cast<void*>(traverse_walk)},
       {Py_tp_clear, reinterpret_cast<void*>(clear_walk)},
       {0, nullptr}}};
  nb::class_<Walk>(module, "Walk", nb::type_slots(slots.data()))
      .def(nb::init<nb::object>())
      .def("add", &Walk::add, nb::arg("root").none(), nb::arg("level"))
      .def("extend", &Walk::extend)
      .def("digest", &Walk::digest)
      .def("tensor_digest", &Walk::tensor_digest)
      .def("record_of", &Walk::record_of, nb::arg("value").none())
      .def("size", &Walk::size)
      .def("changed", &Walk::changed)
      .def("describe", &Walk::describe,
           nb::sig("def describe(self, index: int, /) -> tuple[RecordKind, typing.Any, typing.Any, "
                   "int, typing.Any]"))
      .def("contents", &Walk::contents, nb::arg("index"), nb::arg("now"),
           nb::sig("def contents(self, index: int, now: bool) -> tuple[list[typing.Any], "
                   "list[typing.Any]]"))
      .def("written", &Walk::written, nb::arg("accept"))
      .def("tensors", &Walk::tensors, nb::arg("first"), nb::arg("only_buffers"),
           nb::sig(
               "def tensors(self, first: int, only_buffers: bool) -> list[tuple[int, typing.Any]]"))
      .def_ro("reported", &Walk::reported,
              nb::sig("def reported(self) -> list[tuple[typing.Any, int, int, typing.Any]]"))
      .def_ro("codes", &Walk::codes, nb::sig("def codes(self) -> list[typing.Any]"))
      .def_ro_static("MOST_FOLLOWED_ITEMS", &kMostFollowedItems)
      .def_ro_static("ATTRIBUTES", &trait::kAttributes)
      .def_ro_static("ALL_ATTRIBUTES", &trait::kAllAttributes)
      .def_ro_static("MODULE", &trait::kModule)
      .def_ro_static("TENSOR", &trait::kTensor)
      .def_ro_static("PARAMETER", &trait::kParameter)
      .def_ro_static("ITERABLE", &trait::kIterable)
      .def_ro_static("PARTS", &trait::kParts)
      .def_ro_static("USER_CODE", &trait::kUserCode)
      .def_ro_static("REPORTED", &trait::kReported)
      .def_ro_static("OURS", &trait::kOurs)
      .def_ro_static("IDENTITY", &trait::kIdentity)
      .def_ro_static("HASHED", &trait::kHashed);

  nb::class_<CallHook>(module, "CallHook")
      .def(nb::init<>())
      .def("start", &CallHook::start)
      .def("stop", &CallHook::stop)
      .def("pause", &CallHook::pause)
      .def_ro("seconds", &CallHook::seconds);
}

}  // namespace vramgov::bindings
