"""Watches the functions that a call runs, and tells of an irreversible one before it starts."""

import gc
import linecache
from collections.abc import Callable
from types import FrameType, FunctionType
from typing import Any, Protocol

from .. import _torch
from .._core import CallHook, CallVerdict
from . import irreversible
from .origin import Origin, is_parallel_wrapper, module_of, origin_of_frame

# What these do is a cache or a warning, and happens once however often it is asked for.
_MUTED_MODULES = (
    *("importlib", "_frozen_importlib", "warnings", "_py_warnings", "linecache", "inspect"),
    *("torch._dynamo.convert_frame", "torch._inductor.compile_fx", "torch._inductor.codecache"),
    *("torch._inductor.runtime.triton_heuristics", "torch._logging", "triton", "traceback"),
)
# The parts of torch whose input and output is asked for. That of the others is a cache.
_TORCH_WITH_EFFECTS = (
    *("torch.serialization", "torch.distributed", "torch.utils", "torch.optim", "torch.random"),
    *("torch.cuda.random", "torch._compile", "torch._dynamo.eval_frame"),
)
_TORCH_CALLING_USERS = ("torch.nn.modules", "torch.autograd", "torch._tensor", "torch.amp")
_MODE_METHODS = ("__torch_dispatch__", "__torch_function__")
_OWN_ORIGINS = Origin.RUNTIME, Origin.VRAMGOV
_SEEDING = ("manual_seed", "seed", "set_state")
_POINTERS = ("data_ptr", "numpy", "_to_dlpack", "_to_dlpack_versioned")


class Watched(Protocol):
    """The snapshot, as its guard sees it."""

    def before_code(self, frame: FrameType, origin: Origin) -> str: ...
    def note_input(self, description: str) -> None: ...
    def note_seeding(self, description: str) -> None: ...
    def note_pointer(self, description: str) -> None: ...
    def place_of(self, value: Any) -> str: ...


class Guard:
    def __init__(
        self, watched: Watched, on_irreversible: Callable[[str], None], allows_pointers: bool
    ) -> None:
        self._allows_pointers = allows_pointers
        self._watched = watched
        self._on_irreversible = on_irreversible
        self._outer_modes = [mode for mode in _torch.active_modes() if not watched.place_of(mode)]
        self._abort: BaseException | None = None
        self._has_reported = False
        self._hook = CallHook()
        #: Compiled, so that no signal can come before it. False if the call has replaced the hook.
        self.stop = self._hook.stop
        _torch.never_compile(Guard._on_code)
        _torch.never_compile(Guard._on_builtin)

    @property
    def seconds(self) -> float:
        """That looking at new functions has taken."""
        return self._hook.seconds

    def start(self) -> None:
        self._hook.start(self._on_code, self._on_builtin)

    def forget_abort(self) -> None:
        """Its traceback holds the call's frames."""
        self._abort = None

    def report(self, description: str) -> None:
        if self._abort is not None:  # the user's code has caught it, and goes on
            raise self._abort
        if self._has_reported:
            return
        self._has_reported = True
        try:
            self._on_irreversible(description)
        except BaseException as abort:
            self._abort = abort
            raise
        self._hook.pause()

    def _on_code(self, frame: FrameType) -> CallVerdict:
        code, module, origin = frame.f_code, module_of(frame), origin_of_frame(frame)
        if origin is Origin.VRAMGOV:
            return CallVerdict.harmless
        if code.co_name == "__del__":  # the collector runs it, whatever the call does
            return CallVerdict.muted
        if origin is Origin.RUNTIME:
            return self._on_runtime_code(frame, module, code.co_name)
        if code.co_name in _MODE_METHODS and code.co_argcount:
            mode = frame.f_locals.get(code.co_varnames[0])
            if any(mode is outer for outer in self._outer_modes):  # it stands for the device
                return CallVerdict.muted
        if origin is Origin.INSTALLED and irreversible.has_compiled_code(module.partition(".")[0]):
            self.report(f"a call of {module}, whose compiled code cannot be looked into")
        if _torch.is_generated_by_dynamo(code):
            return CallVerdict.harmless
        if effect := self._watched.before_code(frame, origin):
            self.report(f"{effect}, in {describe_line(frame)}")
        return CallVerdict.harmless

    def _on_runtime_code(self, frame: FrameType, module: str, name: str) -> CallVerdict:
        if module.startswith("triton"):
            self._on_pointer("a Triton kernel")
        if module.startswith(_MUTED_MODULES):
            return CallVerdict.muted
        if (module, name) == ("logging", "_log"):  # its level is enabled
            caller = _caller(frame)
            if caller and origin_of_frame(caller) is not Origin.FRAMEWORK:
                self.report(f"a log message, in {describe_line(caller)}")
            return CallVerdict.muted_once
        if (module, name) == ("torch.nn.parameter", "materialize"):
            self.report("the initialisation of a lazy module")
        if name == "backward" and module in ("torch._tensor", "torch.autograd"):
            caller = frame.f_back
            is_asked_for = caller and origin_of_frame(caller) not in _OWN_ORIGINS
            if caller and is_asked_for and not _torch.in_backward():
                self.report(f"a backward pass of its own, in {describe_line(caller)}")
            return CallVerdict.ask_again
        if _torch.is_wrappers_forward(module, name):
            if _torch.wrapper_communicates(frame):
                self.report("a call of a distributed model that makes collectives of its own")
            return CallVerdict.ask_again
        if effect := irreversible.function_effect(module, name):
            self._report_unless_ours(effect, frame)
            return CallVerdict.ask_again
        if effect := irreversible.hidden_effect(module, name):
            self._report_if_users(effect, frame.f_back)
            return CallVerdict.ask_again
        if module.startswith("torch"):
            self._watched.before_code(frame, Origin.RUNTIME)
        return CallVerdict.harmless

    def _on_builtin(self, frame: FrameType, function: Any) -> CallVerdict:
        home = irreversible.builtin_home(function)
        if effect := irreversible.builtin_effect(function):
            self._report_unless_ours(effect, frame)
        elif irreversible.is_unrepeatable(function):
            _note(self._watched.note_input, f"a call of {function.__name__}()", frame)
        elif function.__name__ in _SEEDING and home == "torch._C":
            _note(self._watched.note_seeding, "a generator of torch's was seeded", frame)
        elif function.__name__ in _POINTERS and home == "torch._C":
            if origin_of_frame(frame) is not Origin.VRAMGOV:
                self._on_pointer(f"a call of {function.__name__}()")
        elif effect := irreversible.hidden_effect(home, function.__name__):
            self._report_if_users(effect, frame)
        else:
            return CallVerdict.harmless
        return CallVerdict.ask_again

    def _on_pointer(self, use: str) -> None:
        if not self._allows_pointers:
            self.report(use)
        self._watched.note_pointer(use)

    def _report_if_users(self, effect: str, caller: FrameType | None) -> None:
        if caller and origin_of_frame(caller) in (Origin.USER, Origin.INSTALLED):
            self.report(f"{effect}, in {describe_line(caller)}")

    def _report_unless_ours(self, effect: str, frame: FrameType) -> None:
        if caller := _caller(frame):
            self.report(f"{effect}, in {describe_line(caller)}")


def _note(note: Callable[[str], None], description: str, frame: FrameType) -> None:
    caller = _caller(frame)
    if caller and origin_of_frame(caller) is not Origin.FRAMEWORK:
        note(f"{description}, in {describe_line(caller)}")


def _caller(start: FrameType) -> FrameType | None:
    """The frame that has asked the runtime for this. None if it is vramgov's or torch's doing."""
    frame: FrameType | None = start
    while frame is not None and (origin := origin_of_frame(frame)) is Origin.RUNTIME:
        module = module_of(frame)
        if module.startswith(_TORCH_CALLING_USERS):  # a layer or a backward pass has asked
            return frame if module_of(start).startswith("torch.distributed") else None
        is_asked_for = module.startswith(_TORCH_WITH_EFFECTS)
        if is_parallel_wrapper(module) or (module.startswith("torch") and not is_asked_for):
            return None
        frame = frame.f_back
    return None if frame is None or origin is Origin.VRAMGOV else frame


def describe_line(frame: FrameType) -> str:
    file, number = frame.f_code.co_filename, frame.f_lineno or frame.f_code.co_firstlineno
    source = linecache.getline(file, number).strip()
    return f"{file}:{number}" + (f" (`{source}`)" if source else "")


def functions_of(frame: FrameType) -> list[Any]:
    """A frame does not say which function it runs, and only that has the cells and defaults."""
    code = frame.f_code
    holders = [frame.f_globals]
    if code.co_argcount:
        holders += map(vars, type(frame.f_locals.get(code.co_varnames[0])).__mro__)
    for holder in holders:
        function = holder.get(code.co_name)
        function = function.fget if type(function) is property else function
        if type(function) is FunctionType and function.__code__ is code:
            return [function]
    return [holder for holder in gc.get_referrers(code) if type(holder) is FunctionType]
