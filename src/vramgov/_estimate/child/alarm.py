"""Interrupts the script's main thread when its time is up, wherever it is."""

import _thread
import signal
import sys
import threading
import time
from collections.abc import Callable
from types import FrameType

_SIGNAL = signal.SIGRTMAX - 1  # scripts have their own uses for SIGALRM


def call_at(deadline: float, function: Callable[[FrameType], None]) -> None:
    if threading.current_thread() is not threading.main_thread():
        return
    signal.signal(_SIGNAL, lambda number, frame: function(frame or sys._getframe()))
    main = threading.get_ident()

    def wait() -> None:
        time.sleep(max(deadline - time.monotonic(), 0))
        signal.pthread_kill(main, _SIGNAL)

    _thread.start_new_thread(wait, ())  # which `threading.enumerate` does not list
