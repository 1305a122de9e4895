"""A wrapped model that is left as the program made it while memory is ample."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .. import _core, _torch
from .._batch.tree import tensors_in
from .._core import Aim
from .._engine.wrapped_model import Budget, WrappedModel
from .._savings.forward import ForwardWrapper
from .discovery import Found
from .report import Report


class FittedModel(WrappedModel):
    """While it rests, only its entries are intercepted, and `torch.compile` sees through those."""

    def __init__(
        self, found: Found, budget: Budget, host: _core.HostBudget, report: Report
    ) -> None:
        self.found, self._report = found, report
        self.is_resting = self.is_entered = False
        #: What a call takes without savings, by whether it trains, and the largest input so far.
        self._needs: dict[bool, tuple[_core.CallNeed, int]] = {}
        self._input_bytes = 0  # of the call that began the last pass
        model = found.roots[0] if len(found.roots) == 1 else nn.ModuleList(found.roots)
        self.name = report.name_of(found.roots)
        super().__init__(model, found.optimizers, budget, host, found.device, compact=False)
        self._entries: dict[nn.Module, Callable[[], None]] = {}

    def start(self) -> None:
        self.executor.weights.adopt_away()
        super().start()
        for module in self.found.compiled:
            self._entries[module] = _torch.around_compiled(module, partial(self._enter, module))
        if self.found.compiled and not self.executor.has_weights_away and self._budget != "min":
            self._rest()

    def close(self) -> None:
        self._wake()
        super().close()

    def release(self) -> None:
        """Leaves the weights where they are."""
        self._spill.close()
        self.executor.abandon()
        self._detach()

    def _detach(self) -> None:
        self.is_resting = False
        while self._entries:
            self._entries.popitem()[1]()
        super()._detach()

    @property
    def is_in_pass(self) -> bool:
        return self.is_entered or self.executor.passes.is_in_pass

    def evict(self, lack_bytes: int) -> int:
        if lack_bytes > 0 and self.executor.inference.resident_bytes:
            self._wake()
        return super().evict(lack_bytes)

    def before_iteration(self, inputs: list[Tensor]) -> None:
        self._input_bytes = _bytes_of(inputs)
        super().before_iteration(inputs)

    def before_inference(self, inputs: list[Tensor]) -> None:
        self._input_bytes = _bytes_of(inputs)
        super().before_inference(inputs)

    def after_inference(self) -> None:
        super().after_inference()
        executor = self.executor
        if not executor.inference.passes_in_a_row or self._awaits_backward:
            return
        if executor.has_weights_away:
            self._report.note_streaming(self.name, executor)
        elif not executor.inference.has_tiled:
            need_bytes = executor.inference.need_bytes + executor.inference.loss_bytes
            self._learn(False, self._input_bytes, need_bytes)
            if self._state.profile is None or self._needs_no_savings:
                self._rest_if_ample(trains=self._state.profile is not None)

    @property
    def _aim(self) -> Aim:
        return Aim.least if self._budget == "min" else Aim.fit

    @property
    def _needs_no_savings(self) -> bool:
        return self._state.plan is not None and self._state.plan.saves_nothing

    def _check_floor(self, budget: Budget, room: _core.Room) -> None:
        """The first step gives a figure that works."""
        self._savings.require_room(room.ceiling_bytes)

    def _after_step(self) -> None:
        was_trained, state = self.last_iteration >= 0 and not self.is_in_pass, self._state
        super()._after_step()
        if self.is_resting:
            self._awaits_backward = False
            self._report.note_step(self.name, None)
        if self.is_resting or not was_trained or self._awaits_backward or state.profile is None:
            return
        if state.plan is None and not state.profile.is_outdated:
            self._follow(self._read_room(self._budget))
        self._report.note_step(self.name, self.executor)
        if self._needs_no_savings:
            self._learn(True, self._input_bytes, self.executor.rise_bytes + self._gradient_bytes())
            self._rest_if_ample(trains=True)
        else:
            self._needs.pop(True, None)
            self._savings.segments.turn_on(needs_spill=True)

    def _gradient_bytes(self) -> int:
        return sum(it.nbytes for it in self.executor.weights.trained if it.grad is not None)

    def _learn(self, trains: bool, input_bytes: int, need_bytes: int) -> None:
        need, most_bytes = self._needs.get(trains, (_core.CallNeed(), 0))
        if input_bytes >= most_bytes:
            need.traced(input_bytes, need_bytes)
            self._needs[trains] = need, input_bytes

    def _is_ample(self, trains: bool, input_bytes: int | None, room: _core.Room) -> bool:
        """An evaluation takes no more than training does."""
        if (known := self._needs.get(trains) or self._needs.get(True)) is None:
            return False
        need_bytes = known[0].likely_bytes(known[1] if input_bytes is None else input_bytes)
        need_bytes += self._shared.claimed_bytes(self, waits=False) * trains
        allocated_bytes = self._memory.usage().allocated_bytes
        return _core.is_ample(need_bytes, allocated_bytes, room.calm_bytes, self.is_resting)

    def _rest_if_ample(self, trains: bool) -> None:
        may_rest = self._budget != "min" and not (self.is_resting or self.is_entered)
        if may_rest and self._is_ample(trains, None, self._room):
            self._rest()

    def _rest(self) -> None:
        passes = self.executor.passes
        inner = {part for block in passes.blocks for part in block.modules()}
        self._spill.close()
        self.executor.abandon()
        self.is_resting = True
        for module in self.model.modules():
            if module not in self._entries and (module not in inner or module in passes.entries):
                module.forward = entry = _Entry(module, self)
                self._entries[module] = entry.retire

    def _wake(self) -> None:
        if self.is_resting:
            self.is_resting = False
            self._savings.engage().set_owner(self)

    def _enter(
        self, module: nn.Module, plainly: Any, with_savings: Any, args: Any, kwargs: Any
    ) -> Any:
        if not self.is_resting:
            return with_savings(*args, **kwargs)
        if self.is_entered or _torch.is_abstract_run() or _torch.in_backward():
            return plainly(*args, **kwargs)
        trains = torch.is_grad_enabled() and self.executor.passes.asks_for_gradients(args, kwargs)
        input_bytes, room = _bytes_of(tensors_in((args, kwargs))), self._read_room(self._budget)
        if trains not in self._needs and _torch.is_compiled(module):
            self._trace(trains, input_bytes, args, kwargs)
        has_spilled = self._memory.usage().spilled_bytes > 0
        if has_spilled or not self._is_ample(trains, input_bytes, room):
            self._needs.pop(trains, None)
            self._wake()
            return self.call_with_savings(module, with_savings, args, kwargs)
        if trains:
            self._shared.note_iteration(self)
            self._awaits_backward, self._was_measured = bool(self.optimizers), True
        self.is_entered = True
        try:
            return plainly(*args, **kwargs)
        finally:
            self.is_entered = False

    def call_with_savings(self, module: nn.Module, forward: Any, args: Any, kwargs: Any) -> Any:
        if module in self.found.compiled:
            return forward(*args, **kwargs)
        return self.executor.passes.call(module, forward, args, kwargs)

    def _trace(self, trains: bool, input_bytes: int, args: Any, kwargs: Any) -> None:
        """A profiled step would run uncompiled, and round differently."""
        executor, root = self.executor, self.found.roots[0]
        self.is_entered = True
        try:
            footprint = executor.tiler.footprint({}, root, root.forward, args, kwargs)
        finally:
            self.is_entered = False
        if footprint is not None and footprint.is_complete:
            situation, groups = executor.sizes.situation(0), executor.sizes.groups()
            coming_bytes = situation.step_bytes + sum(it.bytes - it.weight_bytes for it in groups)
            need_bytes = footprint.training_bytes + coming_bytes
            # The loss is yet to come, and may take several times the model's results.
            need_bytes += 3 * footprint.output_bytes
            self._learn(trains, input_bytes, need_bytes if trains else footprint.passing_bytes)


class _Entry(ForwardWrapper):
    def __init__(self, module: nn.Module, owner: FittedModel) -> None:
        super().__init__(module)
        self._owner = owner

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        forward = self._forward
        if torch.compiler.is_compiling() or self._is_retired or _torch.is_exported_or_traced():
            return forward(*args, **kwargs)
        return self._owner._enter(self._module, forward, forward, args, kwargs)


def _bytes_of(tensors: list[Tensor]) -> int:
    return sum(tensor.numel() * tensor.itemsize for tensor in tensors)
