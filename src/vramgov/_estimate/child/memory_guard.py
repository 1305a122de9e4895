"""Ends a build that takes RAM without bound, as a config with an absurd number can."""

import mmap
import os
import threading
from collections.abc import Callable
from pathlib import Path
from typing import ParamSpec, TypeVar

from ..._core import InvalidInput, format_size
from .failures import message_for, send

P = ParamSpec("P")
R = TypeVar("R")
_MOST_BYTES = 768 << 20
_POLL_SECONDS = 0.01


def bounded(build: Callable[P, R]) -> Callable[P, R]:
    def build_and_watch(*args: P.args, **kwargs: P.kwargs) -> R:
        done = threading.Event()
        if folder := os.environ.get("VRAMGOV_ESTIMATE"):
            watched = Path(folder), _resident_bytes() + _MOST_BYTES, done
            threading.Thread(target=_watch, args=watched, daemon=True).start()
        try:
            return build(*args, **kwargs)
        finally:
            done.set()

    return build_and_watch


def _watch(folder: Path, most_bytes: int, done: threading.Event) -> None:
    while not done.wait(_POLL_SECONDS):
        if _resident_bytes() > most_bytes:
            cause = (
                f"building the model without its weights took over {format_size(_MOST_BYTES)} of "
                "RAM. Check its config for a number that is too large."
            )
            send(folder, message_for(InvalidInput(cause)))
            os._exit(0)


def _resident_bytes() -> int:
    _, resident, shared, *_ = map(int, Path("/proc/self/statm").read_text().split())
    return (resident - shared) * mmap.PAGESIZE
