"""A model's and an optimizer's bytes, as the planner wants them."""

from torch import Tensor, nn
from torch.optim import Optimizer

from .. import _compact, _core, dryrun
from .._memory import Memory
from .mover import Mover
from .slices import Slicer
from .weights import Weights


class Sizes:
    def __init__(
        self,
        weights: Weights,
        slicer: Slicer,
        mover: Mover,
        optimizer: Optimizer | None,
        memory: Memory,
    ) -> None:
        self._weights = weights
        self._slicer = slicer
        self._device, self._on_gpu = mover.device, mover.on_gpu
        self._is_compact = _compact.is_compact(optimizer)
        self._memory = memory

    def groups(self) -> list[_core.Group]:
        return [self._group(one.parameters, one.is_movable) for one in self._weights.groups]

    def lower_room_bytes(self) -> int:
        """The dry-run GPU's pinned memory takes no RAM."""
        is_free = self._on_gpu and dryrun.active()
        return _core.UNLIMITED // 2 if is_free else _core.lower_room_bytes(self._on_gpu)

    def situation(self, room_bytes: int) -> _core.Situation:
        situation, weights, trained = _core.Situation(), self._weights, self._weights.trained
        situation.room_bytes = room_bytes
        away = filter(weights.is_away, weights.group_of)
        situation.lower_room_bytes = self.lower_room_bytes() + sum(
            one.nbytes for parameter in away for one in weights.tensors_of(parameter)
        )
        situation.other_bytes = self._memory.usage().allocated_bytes - weights.resident_bytes()
        step_bytes = (
            _compact.step_bytes(self._device)
            if self._is_compact
            else self._slicer.plain_bytes(trained)
        )
        situation.step_bytes = situation.slice_bytes = step_bytes
        if self._slicer.can_slice:
            situation.slice_bytes = self._slicer.least_bytes(trained)
        situation.on_gpu = self._on_gpu
        situation.parameter_tensors = len(weights.group_of)
        return situation

    def floor(self, model: nn.Module, situation: _core.Situation) -> tuple[int, str]:
        """Whatever the batch, and what sets it."""
        names, parameters = [], []
        for name, one in model.named_parameters():
            names.append(f"{name} and its gradient")
            parameters.append(self._group([one], self._weights.group_of[one].is_movable))
        floor = _core.floor_of(parameters, situation)
        cause = names[floor.parameter] if floor.parameter >= 0 else "the optimizer's step"
        hint = " (with one of torch's optimizers, weights need not)" * (not self._slicer.can_slice)
        staying = _core.format_size(floor.staying_bytes)
        return floor.bytes, f"{cause}, beside {staying} that stay on the device{hint}"

    def coming_state_bytes(self) -> int:
        """That the next step of the optimizer will make on the device."""
        weights = self._weights
        new = (one for one in weights.trained if one.grad is not None and not weights.state_of(one))
        return sum(self._state_bytes(one) for one in new if not weights.is_away(one))

    def _group(self, parameters: list[nn.Parameter], is_movable: bool) -> _core.Group:
        trained = [one for one in parameters if one.requires_grad]
        return _core.Group(
            sum(one.nbytes for one in parameters),
            sum(one.nbytes for one in trained),
            sum(map(self._state_bytes, trained)),
            is_movable,
        )

    def _state_bytes(self, parameter: Tensor) -> int:
        if self._is_compact:
            return _compact.state_bytes(parameter)
        return self._slicer.state_tensors * parameter.nbytes
