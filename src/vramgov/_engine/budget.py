"""The memory that a governor may use, as its budget, its policy and its neighbours leave it."""

from .. import _core
from .._memory import Memory
from .._memory.limit import Limit


class Budget:
    def __init__(self, memory: Memory, limit: Limit, policy: _core.Policy, uses_nccl: bool) -> None:
        self._limit = limit
        self._gauge = _core.RoomGauge(policy)
        if uses_nccl:
            self._gauge.leave_room_for_nccl()
        #: Bytes, "min" for the least memory, or None to follow what is free.
        self.value: int | str | None = None
        memory.supply()  # what others saw before is not our concern
        self.read_room()

    @property
    def size_bytes(self) -> int:
        value = self.value  # another thread may set it
        return value if isinstance(value, int) else _core.UNLIMITED

    @property
    def cap_bytes(self) -> int:
        """What it leaves for tensors."""
        return self._gauge.cap(self.size_bytes)

    @property
    def is_smallest(self) -> bool:
        return self.value == "min"

    def set_policy(self, policy: _core.Policy) -> None:
        self._gauge.set_policy(policy)

    def read_room(self, new_step: bool = False) -> _core.Room:
        self.room = self._limit.read_room(self._gauge, self.size_bytes, new_step)
        return self.room
