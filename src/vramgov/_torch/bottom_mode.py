"""A dispatch mode that outlasts the call that starts it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack, _pop_mode, _push_mode

from .modes import DispatchMode, Schema, schema

Dispatch = Callable[[Schema, tuple[Any, ...], dict[str, Any]], Any]


class BottomMode(DispatchMode):
    """It lies beneath the thread's other modes, so they may come and go in any order."""

    supports_higher_order_operators = True

    def __init__(self, dispatch: Dispatch) -> None:
        super().__init__()
        self._dispatch = dispatch

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if isinstance(func, torch._ops.OpOverload):
            return self._dispatch(schema(func), args, kwargs or {})
        return func(*args, **kwargs or {})

    def set_active(self, is_active: bool) -> None:
        modes = _get_current_dispatch_mode_stack()
        if (self in modes) != is_active:
            set_dispatch_modes([self] * is_active + [mode for mode in modes if mode is not self])


@contextmanager
def without_dispatch_modes() -> Iterator[None]:
    active = _get_current_dispatch_mode_stack()
    try:
        set_dispatch_modes([])
        yield
    finally:
        set_dispatch_modes(active)


def set_dispatch_modes(modes: list[Any]) -> None:
    """This thread's, the lowest first. No mode's `__enter__` or `__exit__` runs."""
    if (active := _get_current_dispatch_mode_stack()) != modes:
        for _ in active:
            _pop_mode()
        for mode in modes:
            _push_mode(mode)
