"""PyTorch training that survives memory pressure and learns the same thing."""

from typing import TYPE_CHECKING

from ._core import DoesNotFit, Error, InvalidInput
from .policy import Always, Policy

if TYPE_CHECKING:
    from .governor import Governor, HalfUpdated, StepResult

__all__ = [
    "Always",
    "DoesNotFit",
    "Error",
    "Governor",
    "HalfUpdated",
    "InvalidInput",
    "Policy",
    "StepResult",
]


def __getattr__(name: str) -> object:
    # These import torch, which takes seconds.
    if name in ("Governor", "HalfUpdated", "StepResult"):
        from . import governor

        return getattr(governor, name)
    raise AttributeError(f"module 'vramgov' has no attribute {name!r}")
