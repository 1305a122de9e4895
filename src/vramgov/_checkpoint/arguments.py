"""Reads a governor's arguments for checkpoints."""

import numbers
import time
from datetime import timedelta
from pathlib import Path
from typing import Any

from .. import _core
from .._core import InvalidInput
from ..policy import read_folder, read_seconds, steps_in
from .save_group import SaveGroup

_ALL = 2**31 - 1


def read_cadence(every: Any) -> _core.Cadence:
    """A bare number is steps, and a time has a unit."""
    steps, seconds = 0, 0.0
    text = str(every).strip() if isinstance(every, (str, numbers.Real)) else ""
    if (count := steps_in(text)) is not None:
        steps = count
    elif isinstance(every, str) and (text[-1:].isalpha() or ":" in text):
        seconds = read_seconds(every, "checkpoint_every")
    elif isinstance(every, timedelta):
        seconds = every.total_seconds()
    if every is not None and not (steps or seconds > 0):
        raise InvalidInput(
            f'checkpoint_every must be a number of steps, or a time like "10min", not {every!r}.'
        )
    return _core.Cadence(steps, seconds, time.monotonic())


def open_store(run_dir: Any, every: Any, keep: Any, save_group: SaveGroup) -> _core.Store | None:
    is_count = isinstance(keep, numbers.Integral) and not isinstance(keep, bool)
    if keep is not None and not (is_count and keep >= 1):
        raise InvalidInput(f"keep_checkpoints must be at least 1, or None for all, not {keep!r}.")
    if run_dir is None:
        if every is not None:
            raise InvalidInput("checkpoint_every needs a run_dir to save in.")
        return None
    folder, count = Path(read_folder(run_dir, "run_dir")), min(int(keep or _ALL), _ALL)
    return save_group.open(folder, count)
