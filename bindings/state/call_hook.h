#pragma once

#include <nanobind/nanobind.h>

#include <cstdint>
#include <vector>

#include "flat_map.h"

namespace vramgov::state {

namespace nb = nanobind;

// What the hook does about later calls of a function that Python has been asked about.
enum class Verdict : std::uint8_t {
  harmless,
  muted,  // nor is anything that it calls looked at
  ask_again,
  muted_once,  // this call is muted, and the next is asked about
};

// A profile hook that asks Python about each function before its first call on this thread.
// A callback that raises aborts that call. Hooks nest, and the user's own keeps its events.
class CallHook {
 public:
  // `on_code(frame)` and `on_builtin(frame, function)` return a Verdict.
  void start(nb::object on_code, nb::object on_builtin);
  // False if something else has replaced the hook meanwhile.
  bool stop();
  void pause() { is_paused_ = true; }

  double seconds = 0;  // spent in the callbacks

 private:
  static int dispatch(PyObject* object, PyFrameObject* frame, int event, PyObject* argument);
  void handle(PyFrameObject* frame, int event, PyObject* argument);

  nb::object on_code_;
  nb::object on_builtin_;
  FlatMap verdicts_;
  std::vector<nb::object> codes_;  // whose addresses are keys
  PyFrameObject* muted_frame_ = nullptr;
  bool is_paused_ = false;
  CallHook* outer_ = nullptr;
  Py_tracefunc displaced_ = nullptr;
};

}  // namespace vramgov::state
