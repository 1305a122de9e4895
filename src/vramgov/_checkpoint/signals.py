"""Turns SIGTERM and SIGUSR1 into a request to stop, which runs meet at their next whole step."""

import os
import signal
import threading
import time
import weakref
from types import FrameType
from typing import Any, NoReturn, Protocol

from .._core import SAVED_STATUS

# Slurm and Kubernetes kill 30 s after their SIGTERM, and Docker after 10 s.
GRACE_SECONDS = 5.0
_RETRY_SECONDS = 0.1
_SIGNALS = (signal.SIGTERM, signal.SIGUSR1)


class Run(Protocol):
    def can_stop(self) -> bool:
        """Whether its state is that of a whole step."""

    def hurry(self, frame: FrameType | None) -> None:
        """May raise, to give up the step that is under way."""

    def save_and_wait(self, reason: str) -> None: ...


_runs: weakref.WeakSet[Run] = weakref.WeakSet()
_previous: dict[int, Any] = {}
_request: tuple[signal.Signals, float] | None = None
_is_stopping = False


def watch(run: Run) -> None:
    """Also takes the place of a handler that has been set since the last call."""
    _runs.add(run)
    if threading.current_thread() is threading.main_thread():
        for number in _SIGNALS:
            if signal.getsignal(number) not in (_handle, signal.SIG_IGN, None):
                _previous[number] = signal.signal(number, _handle)


def unwatch(run: Run) -> None:
    _runs.discard(run)
    if not _runs:
        _step_aside()


def _step_aside() -> None:
    if threading.current_thread() is threading.main_thread():
        for number in [*_previous]:
            if signal.getsignal(number) is _handle:
                signal.signal(number, _previous.pop(number))


def _handle(number: int, frame: FrameType | None) -> None:
    global _request
    if _is_stopping:
        return
    if _request is None and not _runs:  # its governor was dropped
        _step_aside()
        signal.raise_signal(number)
    elif _request is None:
        _request = signal.Signals(number), time.monotonic()
        # Slurm signals a loader's workers too, and torch would raise here when they die.
        if callable(signal.getsignal(signal.SIGCHLD)):
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        threading.Thread(target=_insist, args=(_request,), daemon=True).start()
    elif time.monotonic() - _request[1] >= GRACE_SECONDS:
        stop_if_asked(frame)
        for run in [*_runs]:
            run.hurry(frame)


def _insist(request: tuple[signal.Signals, float]) -> None:
    """The program may be in a long evaluation, or waiting for memory."""
    time.sleep(GRACE_SECONDS)
    while _request is request and not _is_stopping:
        signal.pthread_kill(threading.main_thread().ident or 0, request[0])
        time.sleep(_RETRY_SECONDS)


def stop_if_asked(frame: FrameType | None = None) -> None:
    is_main = threading.current_thread() is threading.main_thread()
    if _request and is_main and not _is_stopping and all(run.can_stop() for run in _runs):
        _stop(_request[0], frame)


def _stop(number: signal.Signals, frame: FrameType | None) -> NoReturn:
    global _request, _is_stopping
    _is_stopping = True
    try:
        for run in [*_runs]:
            run.save_and_wait(number.name)
    finally:
        try:
            if callable(theirs := _previous.get(number)):
                theirs(number, frame)
        finally:
            _request, _is_stopping = None, False
    raise SystemExit(SAVED_STATUS)


def _in_child() -> None:
    global _request
    _runs.clear()
    _request = None
    is_ours = signal.getsignal(signal.SIGUSR1) is _handle
    _step_aside()
    if is_ours and signal.getsignal(signal.SIGUSR1) is signal.SIG_DFL:
        signal.signal(signal.SIGUSR1, lambda *_: None)  # a worker outlives the warning


os.register_at_fork(after_in_child=_in_child)
