"""Saves and restores the state that the user's code can change."""

from .containers import Change
from .generators import GeneratorState
from .snapshot import Snapshot, StateTracker

__all__ = ["Change", "GeneratorState", "Snapshot", "StateTracker"]
