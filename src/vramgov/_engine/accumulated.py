"""The gradients that a framework has accumulated, while the next batch makes its own."""

from collections.abc import Callable
from functools import cached_property

import torch
from torch import Tensor

from .. import _core, _torch
from .._memory import Memory
from .._memory.fetching import in_host_memory
from .._memory.oom import is_out_of_memory, release_frames
from .._savings.mover import Mover
from .._torch import foreach

ByParameter = dict[Tensor, Tensor]


def take(parameters: list[Tensor]) -> ByParameter:
    taken = {}
    for parameter in parameters:
        if (gradient := parameter.grad) is not None:
            taken[parameter], parameter.grad = gradient, None
    return taken


class Accumulated:
    """Within a step they wait apart, where an attempt that is undone cannot spoil them."""

    def __init__(
        self, memory: Memory, device: torch.device, read_room: Callable[[], _core.Room]
    ) -> None:
        self._memory, self._device, self._read_room = memory, device, read_room
        self._earlier: ByParameter = {}
        self.on_device_bytes = 0

    def set_aside(self, parameters: list[Tensor]) -> bool:
        """Says whether there are any."""
        self._earlier = take(parameters)
        movable = filter(self._may_leave, self._earlier.values())
        self.on_device_bytes = sum(gradient.nbytes for gradient in movable)
        return bool(self._earlier)

    def park(self) -> None:
        self._send_away(self._earlier)
        self.on_device_bytes = 0

    @cached_property
    def _mover(self) -> Mover:
        return Mover(self._device)

    def _may_leave(self, gradient: Tensor) -> bool:
        return not (gradient.is_sparse or self._mover.is_lower(gradient))

    def _send_away(self, gradients: ByParameter) -> None:
        """As far as host memory has room."""
        for parameter, gradient in gradients.items():
            if (
                self._may_leave(gradient)
                and (lower := self._mover.try_lower_like(gradient)) is not None
            ):
                self._mover.send(gradient, lower)
                gradients[parameter] = lower
        self._mover.synchronize()

    def give_back(self, fresh: ByParameter) -> None:
        """A parameter's gradient must be on its device. The fresh ones need not be, yet."""
        earlier, self._earlier, self.on_device_bytes = self._earlier, {}, 0
        away_bytes = sum(
            gradient.nbytes
            for parameter, gradient in earlier.items()
            if _torch.true_device(gradient) != _torch.true_device(parameter)
        )
        if away_bytes:
            allocated_bytes = self._memory.usage().allocated_bytes
            room_bytes = self._read_room().on_device_bytes
            if not _core.fits_with_margin(allocated_bytes + away_bytes, room_bytes):
                self._send_away(fresh)
        try:
            _assign(earlier)
        except RuntimeError as error:
            if not is_out_of_memory(error, refused=False):
                raise
            release_frames(error)
            self._send_away(fresh)
            _assign(earlier)


def _assign(gradients: ByParameter) -> None:
    for parameter in [*gradients]:
        parameter.grad = _beside(parameter, gradients[parameter])
        del gradients[parameter]


def _beside(parameter: Tensor, gradient: Tensor) -> Tensor:
    moved = in_host_memory(gradient).to(_torch.true_device(parameter))
    _torch.report_like(moved, parameter)
    return moved


@torch.no_grad()
def scale(fresh: ByParameter, factor: Tensor) -> None:
    if factor.is_cpu and float(factor) == 1:
        return
    for on_host in True, False:
        if here := [gradient for gradient in fresh.values() if gradient.is_cpu is on_host]:
            foreach.scale_each(here, factor.to(here[0].device))


@torch.no_grad()
def deliver(fresh: ByParameter) -> None:
    """Adds them to the parameters' own, which end where the fresh ones are if they can."""
    pairs = []
    while fresh:
        parameter, total = fresh.popitem()
        before = parameter.grad
        is_away = _torch.is_in_host_memory(total) is not _torch.is_in_host_memory(parameter)
        parameter.grad = total = _beside(parameter, total)
        if before is not None and is_away:  # at once, since both may not fit for long
            total.add_(before)
        elif before is not None:
            pairs.append((total, before))
    if pairs:
        foreach.add_each(*map(list, zip(*pairs, strict=True)))
