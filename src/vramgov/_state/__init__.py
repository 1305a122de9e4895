"""Saves and restores the state that the user's code can change."""

from .containers import Change
from .generators import GeneratorState
from .origin import is_users_class
from .snapshot import Snapshot, StateTracker
from .tensors import SMALL_BYTES, treat_as_parameters

__all__ = [
    "SMALL_BYTES",
    "Change",
    "GeneratorState",
    "Snapshot",
    "StateTracker",
    "is_users_class",
    "treat_as_parameters",
]
