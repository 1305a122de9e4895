"""How an attempt has ended."""

from typing import NamedTuple

from torch import Tensor

from .. import _core
from .._split.function import Returned


class Succeeded(NamedTuple):
    returned: Returned
    pieces: list[int]
    is_trimmed: bool
    grad_norm: Tensor | None


class RanOut(NamedTuple):
    shape: _core.Shape
    usage: _core.Usage
    phase: str
    samples: int


class OptimizerLacks(NamedTuple):
    needed_bytes: int


class Refused(NamedTuple):
    """The batch may not be run as these micro-batches."""

    reason: str
    samples: int  # of the one at fault, or 0


class Abandoned:
    """Through no fault of its plan."""


Result = Succeeded | RanOut | OptimizerLacks | Refused | Abandoned
