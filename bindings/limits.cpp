#include <nanobind/stl/string.h>

#include <utility>

#include "bindings.h"
#include "memory/limit_stack.h"

namespace vramgov::bindings {
namespace {

// A native context manager, since Python raises KeyboardInterrupt only in Python code: none can
// come between `with` and the push, or keep the pop from running.
class LimitScope {
 public:
  // `on_change`, unless it is None, is called with the heap's new limit after the push and the pop.
  LimitScope(LimitStack& stack, LimitStack::Owner owner, Bytes limit_bytes, bool is_step,
             nb::object on_change)
      : stack_(stack),
        owner_(owner),
        limit_bytes_(limit_bytes),
        is_step_(is_step),
        on_change_(std::move(on_change)) {}

  void enter() {
    ticket_ = stack_.push(owner_, limit_bytes_, is_step_);
    try {
      notify();
    } catch (...) {
      exit();
      throw;
    }
  }

  void exit() {
    stack_.pop(ticket_);
    notify();
  }

 private:
  void notify() {
    if (!on_change_.is_none()) on_change_(stack_.limit_bytes());
  }

  LimitStack& stack_;
  LimitStack::Owner owner_;
  Bytes limit_bytes_;
  bool is_step_;
  nb::object on_change_;
  LimitStack::Ticket ticket_ = 0;
};

}  // namespace

void bind_limits(nb::module_& module) {
  using namespace nb::literals;
  nb::class_<LimitStack>(module, "LimitStack")
      .def(nb::init<Heap&>())
      .def("add_owner", &LimitStack::add_owner)
      .def("remove_owner", &LimitStack::remove_owner)
      .def("rest", &LimitStack::rest)
      .def("replace_limit", &LimitStack::replace_limit)
      .def("allow_spill", &LimitStack::allow_spill)
      .def("withhold_spill", &LimitStack::withhold_spill)
      .def("in_step", &LimitStack::in_step)
      .def("outer_bytes", &LimitStack::outer_bytes)
      .def_prop_ro("limit_bytes", &LimitStack::limit_bytes);
  nb::class_<LimitScope>(module, "LimitScope")
      .def(nb::init<LimitStack&, LimitStack::Owner, Bytes, bool, nb::object>(), "stack"_a,
           "owner"_a, "limit_bytes"_a, "is_step"_a, "on_change"_a.none(), nb::keep_alive<1, 2>())
      .def("__enter__", &LimitScope::enter)
      .def(
          "__exit__", [](LimitScope& scope, const nb::args&) { scope.exit(); },
          nb::sig("def __exit__(self, *args: object) -> None"));
}

}  // namespace vramgov::bindings
