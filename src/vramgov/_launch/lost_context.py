"""Tells `vramgov run --restart` that a process has died with its CUDA context."""

import atexit
import os
import sys

from .._core import LOST_CONTEXT_STATUS
from .._memory.oom import is_device_fault, reports_out_of_memory


def report_at_exit() -> None:
    atexit.register(_exit_if_lost, os.getpid())


def _exit_if_lost(pid: int) -> None:
    """By now the error is printed, and a save in flight is over."""
    error = getattr(sys, "last_value", None)
    is_fault = error and is_device_fault(error) and not reports_out_of_memory(error, refused=False)
    if is_fault and os.getpid() == pid:
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(LOST_CONTEXT_STATUS)
