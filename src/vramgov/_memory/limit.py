"""Shares a device's one limit among the governors and wrapped models that are open on it."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

from .. import _core
from . import Memory

_open: dict[Memory, list["Limit"]] = defaultdict(list)  # the last to be set comes last


class Limit:
    """Of governors' limits, the last one set is in force, and one that is set within another's step
    cannot exceed that. One that `stands`, as a wrapped model's does, is in force until it closes.
    """

    def __init__(self, memory: Memory, keep_free_bytes: int | None, stands: bool = False) -> None:
        self._memory = memory
        self._all = _open[memory]
        self._bytes: int = _core.UNLIMITED
        self._stands = stands
        self.in_step = False
        memory.open(keep_free_bytes)
        self._all.insert(0, self)

    @property
    def outer_bytes(self) -> int:
        """What the others leave, whatever this one is set to."""
        if len(self._all) == 1:
            return _core.UNLIMITED
        others = self._in_force() if self._stands else self._binding()
        return min((one._bytes for one in others if one is not self), default=_core.UNLIMITED)

    def read_room(self, gauge: _core.RoomGauge, budget_bytes: int, new_step: bool) -> _core.Room:
        supply = self._memory.supply()
        budget_bytes = min(budget_bytes, self.outer_bytes + supply.overhead_bytes)
        return gauge.read(supply, budget_bytes, new_step)

    def set(self, limit_bytes: int) -> None:
        self._bytes = limit_bytes
        if len(self._all) > 1:
            self._all.remove(self)
            self._all.append(self)
            limit_bytes = min(limit_bytes, self.outer_bytes)
        self._memory.set_limit(limit_bytes)

    @contextmanager
    def scope(self, limit_bytes: int) -> Iterator[None]:
        before = self._bytes
        self.set(limit_bytes)
        try:
            yield
        finally:
            self.set(before)

    def rest(self, limit_bytes: int) -> None:
        """Between steps. An outer step that goes on gets its own limit back."""
        self.set(limit_bytes)
        for one in reversed(self._all):
            if one.in_step:
                one.set(one._bytes)
                break

    def close(self) -> None:
        self._all.remove(self)
        left = (one._bytes for one in self._in_force())
        self._memory.set_limit(min(left, default=_core.UNLIMITED))
        self._memory.close()

    def _binding(self) -> list["Limit"]:
        return [one for one in self._all if one.in_step or one._stands]

    def _in_force(self) -> list["Limit"]:
        return self._binding() + [one for one in self._all if not one._stands][-1:]
