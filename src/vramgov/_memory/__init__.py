"""A device's memory: its ledger and limits, and running out of it."""

from .device import Memory, attach, storages_of

__all__ = ["Memory", "attach", "storages_of"]
