"""Tells the models with savings how each backward pass has ended. The user calls `backward`, so
autograd's entry point is the only place where its failure can be seen."""

import weakref
from collections.abc import Callable
from typing import Protocol

from .. import _torch
from . import eviction


class Listener(Protocol):
    def after_backward(self, error: BaseException | None) -> None:
        """The pass may have been another model's."""


_listeners: "weakref.WeakSet[Listener]" = weakref.WeakSet()


def listen(listener: Listener) -> Callable[[], None]:
    """Until the result is called, or the listener is collected."""
    _listeners.add(listener)
    release = _patch.hold(listener)

    def stop() -> None:
        _listeners.discard(listener)
        release()

    return stop


def _report(error: BaseException | None) -> None:
    if _torch.in_backward():
        return
    try:
        for listener in [*_listeners]:
            listener.after_backward(error)
    finally:
        eviction.stop_if_idle()


_patch = _torch.report_backward(eviction.before_backward, _report)
