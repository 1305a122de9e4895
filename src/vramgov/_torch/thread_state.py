"""The settings of torch that context managers change on one thread."""

import sys
import traceback
from contextlib import suppress

import torch
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from .bottom_mode import BottomMode, set_dispatch_modes
from .modes import function_modes

_autograd = torch._C._autograd
_LAST_KEY = torch._C.DispatchKey.PythonDispatcher.value  # that a thread can exclude
_FUNCTIONALITY_KEYS = [torch._C.DispatchKey(number) for number in range(1, _LAST_KEY + 1)]


class ThreadState:
    """An interrupt can land between a context's `__enter__` and its body, or before its `__exit__`.
    This puts back what such a context has left changed."""

    def __init__(self) -> None:
        self._is_grad_enabled = torch.is_grad_enabled()
        self._caches_casts = torch.is_autocast_cache_enabled()
        self._saving_hooks = _autograd._top_saved_tensors_default_hooks(True)
        self._dispatch_modes = _get_current_dispatch_mode_stack()
        self._function_modes = function_modes()
        self._function_state = torch._C._get_torch_function_state()
        self._excluded_keys = torch._C._dispatch_tls_local_exclude_set()
        self._autocast_depth = _autocast_depth()
        self._profiler = sys.getprofile()

    def restore(self, error: BaseException) -> None:
        _finish_contexts(error)
        torch.set_grad_enabled(self._is_grad_enabled)
        torch.set_autocast_cache_enabled(self._caches_casts)
        while _autograd._top_saved_tensors_default_hooks(True) not in (None, self._saving_hooks):
            _autograd._pop_saved_tensors_default_hooks()
        # A bottom mode outlasts calls, so its owner takes it off.
        modes = _get_current_dispatch_mode_stack()
        wanted: list[object] = [mode for mode in modes if isinstance(mode, BottomMode)]
        wanted += [mode for mode in self._dispatch_modes if not isinstance(mode, BottomMode)]
        set_dispatch_modes(wanted)
        if (present := function_modes()) != self._function_modes:
            for _ in present:
                torch._C._pop_torch_function_stack()
            for mode in self._function_modes:
                torch._C._push_on_torch_function_stack(mode)
        torch._C._set_torch_function_state(self._function_state)
        excluded = torch._C._dispatch_tls_local_exclude_set()
        for key in _FUNCTIONALITY_KEYS:
            if excluded.has(key) != self._excluded_keys.has(key):
                torch._C._dispatch_tls_set_dispatch_key_excluded(key, self._excluded_keys.has(key))
        while _autocast_depth() > self._autocast_depth:
            torch.autocast_decrement_nesting()
            torch.clear_autocast_cache()
        if self._profiler is None:
            sys.setprofile(None)


def _autocast_depth() -> int:
    torch.autocast_increment_nesting()
    return int(torch.autocast_decrement_nesting())


def _finish_contexts(error: BaseException) -> None:
    """Ends the contexts that `error` has left half open. Its traceback would keep them so, and they
    would undo their changes at some later time. The user's frames stay as they are."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    for frame in reversed(frames):
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        if package in ("contextlib", "vramgov", "torch"):
            with suppress(RuntimeError):  # it is still running
                frame.clear()
