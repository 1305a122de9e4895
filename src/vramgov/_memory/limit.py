"""One governor's or wrapped model's part in a device's limit. See core/memory/limit_stack.h."""

from contextlib import AbstractContextManager

from .. import _core
from .device import Memory


class Limit:
    """A limit that `stands`, as a wrapped model's does, binds every other one until it closes.

    A governor's binds the others while it has a scope open. While no governor has, the one that
    last rested is in force.
    """

    def __init__(self, memory: Memory, keep_free_bytes: int | None, stands: bool = False) -> None:
        self._memory = memory
        self._stack = memory.limits
        self._on_change = memory.set_limit if memory.follows_limit_in_python else None
        memory.open(keep_free_bytes)
        self._owner = self._stack.add_owner(stands)

    @property
    def in_step(self) -> bool:
        return self._stack.in_step(self._owner)

    @property
    def outer_bytes(self) -> int:
        """What the other limits leave, whatever this one is set to."""
        return self._stack.outer_bytes(self._owner)

    def read_room(self, gauge: _core.RoomGauge, budget_bytes: int, new_step: bool) -> _core.Room:
        supply = self._memory.supply()
        budget_bytes = min(budget_bytes, self.outer_bytes + supply.overhead_bytes)
        return gauge.read(supply, budget_bytes, new_step)

    def scope(self, limit_bytes: int) -> AbstractContextManager[None]:
        """Replaces this limit, also by a higher one, for the length of a `with`."""
        return _core.LimitScope(self._stack, self._owner, limit_bytes, False, self._on_change)

    def lifted(self) -> AbstractContextManager[None]:
        return self.scope(_core.UNLIMITED)

    def step(self) -> AbstractContextManager[None]:
        """As `lifted`, and `in_step` is true inside."""
        return _core.LimitScope(self._stack, self._owner, _core.UNLIMITED, True, self._on_change)

    def rest(self, limit_bytes: int) -> None:
        """Sets what holds while no scope is open."""
        self._stack.rest(self._owner, limit_bytes)
        self._notify()

    def lift(self) -> None:
        """Lifts the innermost scope's limit for the rest of that scope, as from inside a hook."""
        if self._stack.replace_limit(self._owner, _core.UNLIMITED):
            self._notify()

    def allow_spill(self, most_bytes: int, folder: str | None = None) -> None:
        """Until the innermost scope ends, up to `most_bytes` more spill rather than be refused.

        Nothing is claimed before an allocation needs it. `folder` is for the CPU's spill file.
        """
        if not self._stack.allow_spill(self._owner, most_bytes, folder or ""):
            raise _core.Error("Spilling can only be allowed inside one of the limit's scopes.")

    def spill_room_bytes(self, folder: str | None = None) -> int:
        """How much more the host budget, or on the CPU `folder`, lets spill now."""
        return max(self._memory.spill_room_bytes(folder), 0)

    def close(self) -> None:
        self._stack.remove_owner(self._owner)
        self._memory.close()
        self._notify()

    def _notify(self) -> None:
        if self._on_change:
            self._on_change(self._stack.limit_bytes)
