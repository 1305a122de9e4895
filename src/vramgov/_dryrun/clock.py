"""The host's side of the simulated clock. Only for a process on the dry-run GPU.

All threads share the main timeline, except while they are `beside` it.
"""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache


def now() -> float:
    """The calling thread's simulated time, in seconds."""
    seconds: float = _library().vramgov_dryrun_now()
    return seconds


def wait_until(seconds: float) -> None:
    """The calling thread's time becomes at least that."""
    _library().vramgov_dryrun_wait_until(ctypes.c_double(seconds))


@contextmanager
def beside(start: float) -> Iterator[None]:
    """The calling thread works on the host's second timeline, from `start` or from where that is.

    Its host work and its waits for the GPU do not delay the main timeline. Whoever waits for its
    result calls `wait_until` with the `now()` at its end.
    """
    was_beside = _library().vramgov_dryrun_set_beside(1)
    try:
        wait_until(start)
        yield
    finally:
        _library().vramgov_dryrun_set_beside(was_beside)


def spend_on_host(size_bytes: int) -> None:
    """The calling thread reads or writes that much memory."""
    _library().vramgov_dryrun_spend_on_host(ctypes.c_double(size_bytes))


def spend_on_device(stream: int, flops: float, element_bytes: int, size_bytes: int) -> None:
    """Queues a kernel that does that arithmetic, and reads or writes that much memory."""
    _library().vramgov_dryrun_spend_on_device(
        ctypes.c_void_p(stream), ctypes.c_double(flops), element_bytes, ctypes.c_double(size_bytes)
    )


@cache
def _library() -> ctypes.CDLL:
    library = ctypes.CDLL(None)
    library.vramgov_dryrun_now.restype = ctypes.c_double
    return library
