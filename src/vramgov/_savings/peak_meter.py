"""Readings for a profiled step: what is allocated, and the peak since the last one."""

import gc
import weakref
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from .. import _core
from .._memory import Memory

_all: "weakref.WeakSet[PeakMeter]" = weakref.WeakSet()
_paused_bytes: dict[Memory, int] = {}  # what was allocated when `unseen` began


class PeakMeter:
    """Two models may be profiled at once, and the ledger has one peak. What the collector frees
    meanwhile still counts, or the step would seem to need that much less."""

    def __init__(self, memory: Memory) -> None:
        self._memory = memory
        self._peak_bytes = 0
        self._offset_bytes = 0  # what was collected, less what is hidden
        self._before_collection_bytes = 0
        self.refused_bytes = 0  # which the ledger forgets with its peak
        self.has_spilled = False
        _all.add(self)
        if _on_collection not in gc.callbacks:
            gc.callbacks.append(_on_collection)

    def __call__(self) -> _core.Usage:
        usage = _core.Usage()
        usage.allocated_bytes = self._lap() + self._offset_bytes
        usage.peak_bytes, self._peak_bytes = max(self._peak_bytes, usage.allocated_bytes), 0
        return usage

    def hide(self, size_bytes: int) -> None:
        """So many bytes that are allocated no longer count."""
        self._lap()
        for peak_meter in self._on_this_memory():
            peak_meter._offset_bytes -= size_bytes

    @contextmanager
    def unseen(self) -> Iterator[None]:
        """What is allocated or freed within it is no part of the step."""
        if self not in _all or self._memory in _paused_bytes:
            yield
            return
        _paused_bytes[self._memory] = self._lap()
        try:
            yield
        finally:
            usage = self._memory.usage()
            self._memory.restart_peak()
            added_bytes = usage.allocated_bytes - _paused_bytes.pop(self._memory)
            for peak_meter in self._on_this_memory():
                peak_meter._offset_bytes -= added_bytes
                peak_meter._note(usage)

    def close(self) -> None:
        _all.discard(self)
        if not _all and _on_collection in gc.callbacks:
            gc.callbacks.remove(_on_collection)

    def _on_this_memory(self) -> list["PeakMeter"]:
        return [meter for meter in _all if meter._memory is self._memory]

    def _lap(self) -> int:
        if self._memory in _paused_bytes:
            return _paused_bytes[self._memory]
        usage = self._memory.usage()
        self._memory.restart_peak()
        for peak_meter in self._on_this_memory():
            peak_meter._peak_bytes = max(
                peak_meter._peak_bytes, usage.peak_bytes + peak_meter._offset_bytes
            )
            peak_meter._note(usage)
        return usage.allocated_bytes

    def _note(self, usage: _core.Usage) -> None:
        self.refused_bytes = max(self.refused_bytes, usage.refused_bytes)
        self.has_spilled |= usage.peak_spilled_bytes > 0


def unseen(memory: Memory) -> AbstractContextManager[None]:
    """By whichever steps are being profiled."""
    return next((meter.unseen() for meter in _all if meter._memory is memory), nullcontext())


def _on_collection(phase: str, _: Any) -> None:
    for peak_meter in [*_all]:
        seen_bytes = peak_meter._lap() + peak_meter._offset_bytes
        if phase == "stop":
            peak_meter._offset_bytes += max(peak_meter._before_collection_bytes - seen_bytes, 0)
        peak_meter._before_collection_bytes = seen_bytes
