"""The gradients that a framework has accumulated, while the next batch makes its own."""

from collections.abc import Callable
from functools import cached_property

import torch
from torch import Tensor

from .. import _core
from .._core import DoesNotFit
from .._engine.engine import Engine
from .._engine.stepper import StepResult
from .._memory.oom import is_out_of_memory, release_frames
from .._savings.mover import Mover
from .._torch import foreach

Gradients = dict[Tensor, Tensor]


class Accumulated:
    def __init__(self, engine: Engine) -> None:
        self._engine, self._rig = engine, engine.rig
        self._parking = _core.Parking()

    def take(self) -> Gradients:
        taken = {}
        for one in self._rig.gradients.parameters:
            if (gradient := one.grad) is not None:
                taken[one], one.grad = gradient, None
        return taken

    def beside(
        self, earlier: Gradients, step: Callable[[], StepResult]
    ) -> tuple[StepResult, Gradients]:
        """The step's own gradients. The earlier ones wait apart, where a try that is undone cannot
        spoil them, and are the parameters' again at the end."""
        fresh: Gradients = {}
        try:
            waiting_bytes = self._on_device_bytes(earlier) if earlier else 0
            if earlier and self._parking.must_leave(waiting_bytes, self._engine.read_room(False)):
                waiting_bytes = self._send_away(earlier)
            try:
                result = step()
            except DoesNotFit:
                if not waiting_bytes:
                    raise
                waiting_bytes = self._send_away(earlier)
                result = step()
            self._parking.ran(result.peak_bytes, waiting_bytes)
            fresh = self.take()
        except BaseException:
            self._rig.gradients.clear()
            raise
        finally:
            if earlier:
                self._give_back(earlier, fresh)
        return result, fresh

    @cached_property
    def _mover(self) -> Mover:
        return Mover(self._rig.device)

    def _on_device_bytes(self, gradients: Gradients) -> int:
        return sum(one.nbytes for one in gradients.values() if self._may_leave(one))

    def _may_leave(self, gradient: Tensor) -> bool:
        return not (gradient.is_sparse or self._mover.is_lower(gradient))

    def _send_away(self, gradients: Gradients) -> int:
        """As far as the lower tier has room."""
        for key, one in gradients.items():
            if self._may_leave(one) and (lower := self._mover.try_lower_like(one)) is not None:
                self._mover.send(one, lower)
                gradients[key] = lower
        self._mover.synchronize()
        return 0

    def _give_back(self, earlier: Gradients, fresh: Gradients) -> None:
        """A parameter's gradient must be on its device. The fresh ones need not be, yet."""
        away_bytes = sum(one.nbytes for key, one in earlier.items() if one.device != key.device)
        if away_bytes:
            allocated_bytes = self._rig.memory.usage().allocated_bytes
            room = self._engine.read_room(False)
            if not self._parking.may_return(away_bytes, allocated_bytes, room):
                self._send_away(fresh)
        try:
            _assign(earlier)
        except RuntimeError as error:
            if not is_out_of_memory(error, refused=False):
                raise
            release_frames(error)
            self._send_away(fresh)
            _assign(earlier)


def _assign(gradients: Gradients) -> None:
    for key in [*gradients]:
        key.grad = gradients[key].to(key.device)
        del gradients[key]


@torch.no_grad()
def deliver(fresh: Gradients, factor: Tensor | float) -> None:
    """Adds them to the parameters' own, which end where the fresh ones are if they can."""
    if (isinstance(factor, Tensor) and not factor.is_cpu) or float(factor) != 1:
        for on_host in True, False:
            if here := [one for one in fresh.values() if one.is_cpu is on_host]:
                by = factor.to(here[0].device) if isinstance(factor, Tensor) else factor
                foreach.scale_each(here, by)
    pairs = []
    while fresh:
        key, total = fresh.popitem()
        before, is_away = key.grad, total.is_cpu is not key.is_cpu
        key.grad = total = total.to(key.device) if is_away else total
        if before is not None and is_away:  # at once, since both may not fit for long
            total.add_(before)
        elif before is not None:
            pairs.append((total, before))
    if pairs:
        foreach.add_each(*map(list, zip(*pairs, strict=True)))
