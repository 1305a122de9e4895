#include "call_hook.h"

#include <frameobject.h>

#include <chrono>
#include <exception>
#include <utility>

namespace vramgov::state {
namespace {

thread_local CallHook* innermost_hook = nullptr;

// The profiler's own object stays, so that `sys.getprofile()` gives what it gave.
void set_profile_function(Py_tracefunc function) {
  const nb::object object = nb::borrow(PyThreadState_Get()->c_profileobj);
  PyEval_SetProfile(function, object.ptr());
}

}  // namespace

void CallHook::start(nb::object on_code, nb::object on_builtin) {
  on_code_ = std::move(on_code);
  on_builtin_ = std::move(on_builtin);
  displaced_ = PyThreadState_Get()->c_profilefunc;
  outer_ = std::exchange(innermost_hook, this);
  set_profile_function(dispatch);
}

bool CallHook::stop() {
  if (!on_code_) {
    return true;
  }
  CallHook** link = &innermost_hook;
  while (*link != nullptr && *link != this) {
    link = &(*link)->outer_;
  }
  if (*link != nullptr) {
    *link = outer_;
  }
  const bool is_intact = PyThreadState_Get()->c_profilefunc == dispatch;
  if (is_intact) {
    set_profile_function(displaced_);
  }
  on_code_.reset();
  on_builtin_.reset();
  return is_intact;
}

int CallHook::dispatch(PyObject* object, PyFrameObject* frame, int event, PyObject* argument) {
  Py_tracefunc users = nullptr;
  try {
    for (CallHook* hook = innermost_hook; hook != nullptr; hook = hook->outer_) {
      hook->handle(frame, event, argument);
      if (users == nullptr && hook->displaced_ != dispatch) {
        users = hook->displaced_;
      }
    }
  } catch (nb::python_error& error) {
    error.restore();
    return -1;
  } catch (const std::exception& error) {
    PyErr_SetString(PyExc_RuntimeError, error.what());
    return -1;
  }
  return users != nullptr ? users(object, frame, event, argument) : 0;
}

void CallHook::handle(PyFrameObject* frame, int event, PyObject* argument) {
  if (muted_frame_ != nullptr || is_paused_) {
    if (event == PyTrace_RETURN && frame == muted_frame_) {
      muted_frame_ = nullptr;
    }
    return;
  }
  const nb::handle frame_object(reinterpret_cast<PyObject*>(frame));
  const auto judge = [this](const void* key, const auto& ask) {
    const std::int32_t known = verdicts_.find(address(key));
    if (known != FlatMap::kAbsent && static_cast<Verdict>(known) < Verdict::ask_again) {
      return static_cast<Verdict>(known);
    }
    const auto began = std::chrono::steady_clock::now();
    const auto verdict = nb::cast<Verdict>(ask(known == FlatMap::kAbsent));
    seconds += std::chrono::duration<double>(std::chrono::steady_clock::now() - began).count();
    verdicts_.set(address(key), static_cast<int>(verdict));
    return verdict;
  };
  if (event == PyTrace_CALL) {
    const nb::object code = nb::steal(reinterpret_cast<PyObject*>(PyFrame_GetCode(frame)));
    const Verdict verdict = judge(code.ptr(), [&](bool is_first) {
      if (is_first) {
        codes_.push_back(code);
      }
      return on_code_(frame_object);
    });
    muted_frame_ = verdict == Verdict::muted || verdict == Verdict::muted_once ? frame : nullptr;
  } else if (event == PyTrace_C_CALL && PyCFunction_Check(argument)) {
    judge(reinterpret_cast<PyCFunctionObject*>(argument)->m_ml,
          [&](bool) { return on_builtin_(frame_object, nb::handle(argument)); });
  }
}

}  // namespace vramgov::state
