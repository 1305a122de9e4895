"""Readings for a survey: what is allocated, and the peak since the last one."""

import gc
import weakref
from typing import Any

from .. import _core
from .._memory import Memory

_all: "weakref.WeakSet[Laps]" = weakref.WeakSet()


class Laps:
    """Two models may be surveyed at once, and the ledger has one peak. What the collector frees
    meanwhile still counts, or the step would seem to need that much less."""

    def __init__(self, memory: Memory) -> None:
        self._memory = memory
        self._peak_bytes = 0
        self._collected_bytes = 0
        self._before_collection_bytes = 0
        self.refused_bytes = 0  # which the ledger forgets with its peak
        _all.add(self)
        if _on_collection not in gc.callbacks:
            gc.callbacks.append(_on_collection)

    def __call__(self) -> _core.Usage:
        usage = self._lap()
        usage.allocated_bytes += self._collected_bytes
        usage.peak_bytes, self._peak_bytes = self._peak_bytes, 0
        return usage

    def close(self) -> None:
        _all.discard(self)
        if not _all and _on_collection in gc.callbacks:
            gc.callbacks.remove(_on_collection)

    def _lap(self) -> _core.Usage:
        usage = self._memory.usage()
        self._memory.restart_peak()
        for one in [*_all]:
            if one._memory is self._memory:
                one._peak_bytes = max(one._peak_bytes, usage.peak_bytes + one._collected_bytes)
                one.refused_bytes = max(one.refused_bytes, usage.refused_bytes)
        return usage


def _on_collection(phase: str, _: Any) -> None:
    for one in [*_all]:
        allocated_bytes = one._lap().allocated_bytes
        if phase == "stop":
            one._collected_bytes += max(one._before_collection_bytes - allocated_bytes, 0)
        one._before_collection_bytes = allocated_bytes
