"""A device's memory: its ledger and limits, and running out of it."""

from .device import Memory, attach, attach_chosen, attach_new_cpu, storages_of

__all__ = ["Memory", "attach", "attach_chosen", "attach_new_cpu", "storages_of"]
