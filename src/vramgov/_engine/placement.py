"""Brings a run's tensors to where they are to live, and keeps the budget between steps."""

import torch
from torch import Tensor
from torch.optim import Optimizer

from .. import _arguments, _core
from .engine import Engine


class Placement:
    def __init__(self, engine: Engine, optimizer: Optimizer | None) -> None:
        self._engine = engine
        self._rig = engine.rig
        self._optimizer = optimizer

    def move_in(self) -> None:
        """For a model that starts on another device."""
        rig = self._rig
        away = (one for one in rig.gradients.parameters if one.device != rig.device)
        if not self.make_room(sum(one.nbytes for one in away)):
            _arguments.place(rig.model, self._optimizer, rig.device)
        self.hold_budget()

    def make_room(self, size_bytes: int) -> bool:
        """For so many more bytes that stay. Says whether weights now live in the lower tier."""
        rig, engine = self._rig, self._engine
        rig.limit.set(_core.UNLIMITED)
        room_bytes = engine.read_room(False).now_bytes - rig.memory.usage().allocated_bytes
        is_short = engine.may_save and size_bytes > room_bytes // 2
        if is_short:
            rig.savings.require_room(engine.room.ceiling_bytes)
            rig.savings.engage().arrive()
        return is_short

    def place_state(self, parameter: Tensor, state: Tensor) -> Tensor:
        """A copy of some of the optimizer's state, where the parameter's belongs."""
        executor = self._rig.savings.executor
        if executor is None or not executor.weights.is_away(parameter):
            device = parameter.device
        elif state.shape == parameter.shape and not state.is_sparse:
            like = torch.empty_like(parameter, dtype=state.dtype, device="meta")
            return executor.mover.copy_to_lower(
                state, executor.mover.lower_like(like, is_lasting=True)
            )
        else:
            device = self._rig.device
        if state.shape != parameter.shape or state.is_sparse or parameter.is_contiguous():
            return state.to(device, copy=True)
        # A fused optimizer needs the parameter's strides.
        return torch.empty_like(parameter, dtype=state.dtype, device=device).copy_(state)

    def spare_ram_bytes(self, peak_bytes: int) -> int:
        """What the budget leaves to a save, beside a step with that peak."""
        if self._rig.on_card:
            return _core.UNLIMITED
        used_bytes = max(peak_bytes, self._rig.memory.usage().reserved_bytes)
        return min(self._engine.cap_bytes, self._engine.room.now_bytes) - used_bytes

    def hold_budget(self, is_met: bool = True) -> None:
        """A budget that cannot be met is not enforced between steps, so users can still save."""
        memory, cap_bytes = self._rig.memory, self._engine.cap_bytes if is_met else _core.UNLIMITED
        most_bytes = cap_bytes + memory.native.spill_bytes
        if memory.usage().allocated_bytes > most_bytes:
            self._rig.gradients.release()
            if memory.usage().allocated_bytes > most_bytes:
                cap_bytes = _core.UNLIMITED
        self._rig.limit.rest(cap_bytes)
