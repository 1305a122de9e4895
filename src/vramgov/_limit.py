"""Shares a device's one limit among the governors that are open on it."""

from collections import defaultdict

from . import _core
from ._memory import Memory

_open: dict[Memory, list["Limit"]] = defaultdict(list)  # the last to be set comes last


class Limit:
    """The last one set is in force. One that is set within another's step cannot exceed that."""

    def __init__(self, memory: Memory, keep_free_bytes: int | None) -> None:
        self._memory = memory
        self._all = _open[memory]
        self._bytes: int = _core.UNLIMITED
        self.in_step = False
        memory.open(keep_free_bytes)
        self._all.insert(0, self)

    @property
    def outer_bytes(self) -> int:
        if len(self._all) == 1:
            return _core.UNLIMITED
        outer = (one._bytes for one in self._all if one.in_step and one is not self)
        return min(outer, default=_core.UNLIMITED)

    def set(self, limit_bytes: int) -> None:
        self._bytes = limit_bytes
        if len(self._all) > 1:
            self._all.remove(self)
            self._all.append(self)
            limit_bytes = min(limit_bytes, self.outer_bytes)
        self._memory.set_limit(limit_bytes)

    def rest(self, limit_bytes: int) -> None:
        """Between steps. An outer step that goes on gets its own limit back."""
        self.set(limit_bytes)
        for one in reversed(self._all):
            if one.in_step:
                one.set(one._bytes)
                break

    def close(self) -> None:
        self._all.remove(self)
        if self._all:
            self._all[-1].rest(self._all[-1]._bytes)
        else:
            self._memory.set_limit(_core.UNLIMITED)
        self._memory.close()
