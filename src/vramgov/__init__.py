"""PyTorch training that survives memory pressure and learns the same thing."""

import importlib
from typing import TYPE_CHECKING

from ._core import CheckpointError, DoesNotFit, Error, InvalidInput
from .policy import Always, Policy

if TYPE_CHECKING:
    # Not in __all__, where a star import would need their libraries.
    from . import accelerate as accelerate
    from . import chaos
    from . import dryrun as dryrun
    from . import hf as hf
    from . import lightning as lightning
    from ._engine.update import HalfUpdated
    from ._estimate.api import estimate
    from ._estimate.result import Estimate
    from ._savings.summary import Plan
    from .fitting import Fit, fit
    from .governor import Governor, StepResult
    from .limits import Limit, limit
    from .reservations import Reservation, reserve
    from .wrapping import keep_on_host, plan_of, unwrap, wrap

__all__ = [
    "Always",
    "CheckpointError",
    "DoesNotFit",
    "Error",
    "Estimate",
    "Fit",
    "Governor",
    "HalfUpdated",
    "InvalidInput",
    "Limit",
    "Plan",
    "Policy",
    "Reservation",
    "StepResult",
    "chaos",
    "estimate",
    "fit",
    "keep_on_host",
    "limit",
    "plan_of",
    "reserve",
    "unwrap",
    "wrap",
]

# Most of these import torch, which takes seconds.
_LAZY = {
    "_estimate.api": ("Estimate", "estimate"),
    "_savings.summary": ("Plan",),
    "fitting": ("Fit", "fit"),
    "governor": ("Governor", "StepResult"),
    "_engine.update": ("HalfUpdated",),
    "limits": ("Limit", "limit"),
    "reservations": ("Reservation", "reserve"),
    "wrapping": ("keep_on_host", "plan_of", "unwrap", "wrap"),
}


def _import_lazily(name: str) -> object:
    if name in ("accelerate", "chaos", "dryrun", "hf", "lightning"):
        return importlib.import_module(f".{name}", __name__)
    for module, names in _LAZY.items():
        if name in names:
            return getattr(importlib.import_module(f".{module}", __name__), name)
    raise AttributeError(f"module 'vramgov' has no attribute {name!r}")


if not TYPE_CHECKING:  # a type checker would take it to mean that every name exists
    __getattr__ = _import_lazily
