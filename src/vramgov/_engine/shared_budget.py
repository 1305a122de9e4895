"""How the wrapped models on one device share it.

Each model that trains has a plan, for its part of the memory. The weights of the others, such as a
teacher or a VAE, get what the plans leave. A model that lacks memory evicts the weights of any
other that is between its passes.
"""

import weakref
from contextlib import AbstractContextManager
from typing import Protocol

from torch import Tensor

from .. import _core
from .._core import DoesNotFit
from .._memory import Memory
from .._savings.executor import PlanExecutor

#: A model that has had no backward pass while another had so many no longer trains.
_IDLE_ITERATIONS = 32
#: How long a refusal waits for the other models' first steps, which may need more.
_PATIENT_ITERATIONS = 5


class Member(Protocol):
    executor: PlanExecutor
    last_iteration: int  # by the shared count; negative if it has had none
    base_bytes: int  # that no model held when its last iteration began

    @property
    def is_busy(self) -> bool:
        """In a pass, or between a forward pass and its backward pass."""

    @property
    def awaits_first_plan(self) -> bool: ...
    @property
    def room_bytes(self) -> int: ...
    def evict(self, lack_bytes: int) -> int: ...
    def keep_on_device(self, weights: set[Tensor]) -> None: ...
    def spilling(self) -> AbstractContextManager[None]: ...


class SharedBudget:
    def __init__(self, on_gpu: bool) -> None:
        self._on_gpu = on_gpu
        self.members: weakref.WeakSet[Member] = weakref.WeakSet()
        self._iterations = 0
        self._refusal: tuple[DoesNotFit, int] | None = None  # and when it was made

    @staticmethod
    def of(memory: Memory) -> "SharedBudget":
        if memory not in _all:
            _all[memory] = SharedBudget(isinstance(memory.native, _core.CudaMemory))
        return _all[memory]

    @staticmethod
    def all_members() -> list[Member]:
        return [member for shared in _all.values() for member in shared.members]

    def note_iteration(self, member: Member) -> None:
        self._iterations += 1
        member.last_iteration = self._iterations

    def reclaimable_bytes(self, member: Member) -> int:
        """The weights that give way to its plan."""
        idle = (it for it in self._others(member) if not (self._trains(it) or it.is_busy))
        return sum(other.executor.inference.resident_bytes for other in idle)

    def reclaim(self, member: Member, peak_bytes: int, room_bytes: int) -> None:
        """Leaves room for a plan with that peak."""
        if reclaimable_bytes := self.reclaimable_bytes(member):
            usable_bytes = _core.inference_room_bytes(room_bytes, self._on_gpu)
            self.evict(
                member, min(peak_bytes + reclaimable_bytes - usable_bytes, reclaimable_bytes)
            )

    def evict(self, member: Member | None, lack_bytes: int) -> bool:
        """Says whether any weights have left."""
        left_bytes = 0
        for other in sorted(self._others(member), key=self._trains) if lack_bytes > 0 else ():
            if not other.is_busy:
                left_bytes += other.evict(lack_bytes - left_bytes)
        return left_bytes > 0

    def between_bytes(self, member: Member, room_bytes: int) -> int:
        """What its plan leaves free between steps, so that other models need not evict it."""
        needs = (other.executor.inference.need_bytes for other in self._others(member))
        return min(max(needs, default=0), room_bytes // 2)

    def claimed_bytes(self, member: Member, waits: bool = True) -> int:
        """What the other models' steps will take. If it `waits`, all until each has a plan."""
        others = self._others(member)
        if waits and any(it.awaits_first_plan and it.last_iteration >= 0 for it in others):
            return _core.UNLIMITED // 2
        return sum(other.executor.rise_bytes for other in others if self._trains(other))

    def room_for(self, member: Member, room_bytes: int) -> int:
        """To plan its next step for."""
        others = [other for other in self._others(member) if self._trains(other)]
        if not others:
            return room_bytes
        other_bytes = member.executor.situation(room_bytes).other_bytes
        member.base_bytes = other_bytes - sum(it.executor.resident_bytes() for it in others)
        plain = [it.executor.plain_bytes() for it in (member, *others)]
        base_bytes = min(it.base_bytes for it in (member, *others))
        return _core.shared_room_bytes(room_bytes, base_bytes, other_bytes, plain[0], sum(plain))

    def refuse(self, refusal: DoesNotFit) -> None:
        """Keeps the one that asks for most, for `due_refusal`."""
        kept, since = self._refusal or (refusal, self._iterations)
        self._refusal = max(kept, refusal, key=lambda it: it.needed_bytes or 0), since

    def due_refusal(self) -> DoesNotFit | None:
        if self._refusal is None:
            return None
        refusal, since = self._refusal
        is_early = self._iterations - since < _PATIENT_ITERATIONS
        if is_early and any(member.awaits_first_plan for member in self.members):
            return None
        self._refusal = None
        return refusal

    def forget_refusal(self) -> None:
        self._refusal = None

    def _others(self, member: Member | None) -> list[Member]:
        return [other for other in self.members if other is not member]

    def _trains(self, member: Member) -> bool:
        return member.last_iteration >= max(self._iterations - _IDLE_ITERATIONS, 0)


_all: dict[Memory, SharedBudget] = {}
