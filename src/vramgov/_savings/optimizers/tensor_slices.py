"""Calls the user's own optimizer for a few parameters at a time, which come to the device whole.

The parameters stay the same objects, at the same places in their groups, since an optimizer may
know them by either. Those of other slices have no gradient meanwhile.
"""

from collections.abc import Container
from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import islice

from torch import Tensor
from torch.optim import Optimizer

from ... import _core, _torch
from ..mover import Mover, Ready
from ..weights import Weights
from .footprint import Footprint


@dataclass
class _Slice:
    parameters: list[Tensor]
    # By the id of each offloaded tensor: it, its memory on the host, and its copy on the device.
    fetched: dict[int, tuple[Tensor, Tensor, Tensor]] = field(default_factory=dict)
    arrivals: list[Ready] = field(default_factory=list)


def need_bytes(parameter: Tensor, footprint: Footprint, is_away: bool) -> int:
    """On the device, for its update."""
    fetched_bytes = 2 * parameter.nbytes + footprint.state_bytes(parameter) if is_away else 0
    return fetched_bytes + footprint.temporary_bytes([parameter])


class TensorSlices:
    """For one step."""

    def __init__(
        self, optimizer: Optimizer, mover: Mover, weights: Weights, changes_gradients: bool
    ) -> None:
        self._optimizer, self._mover, self._weights = optimizer, mover, weights
        self._changes_gradients = changes_gradients
        self._gradients: dict[Tensor, Tensor | None] = {}

    def step(self, footprint: Footprint, free_bytes: int, skipped: Container[Tensor]) -> None:
        groups, mover = self._optimizer.param_groups, self._mover
        listed = (parameter for group in groups for parameter in group["params"])
        self._gradients = {it: it.grad for it in listed if it.grad is not None}
        due = [parameter for parameter in self._gradients if parameter not in skipped]
        needs = [need_bytes(it, footprint, self._weights.lives_on_host(it)) for it in due]
        plans, left = _core.tensor_slices(needs, free_bytes, mover.window_bytes), iter(due)
        with ExitStack() as stack:
            stack.callback(self._restore_gradients)
            stack.callback(mover.synchronize)
            stack.enter_context(_torch.without_step_hooks(type(self._optimizer)))
            for parameter in self._gradients:
                parameter.grad = None
            mover.synchronize()
            fetched: list[_Slice] = []
            stack.callback(lambda: [*map(self._wait, fetched)])  # after an error
            for plan in plans:
                if fetched and not plan.is_prefetched:
                    self._run(fetched.pop())
                    mover.finish_sending()
                fetched.append(_Slice([*islice(left, plan.parameters)]))
                self._fetch(fetched[-1])
                if len(fetched) > 1:
                    self._run(fetched.pop(0))
            self._run(fetched.pop())

    def _tensors_of(self, parameter: Tensor) -> list[Tensor]:
        state = self._weights.state.moving_with(parameter)
        return [it for it in (parameter, self._gradients[parameter], *state) if it is not None]

    def _fetch(self, part: _Slice) -> None:
        mover = self._mover
        for tensor in (it for parameter in part.parameters for it in self._tensors_of(parameter)):
            if mover.is_lower(tensor) and id(tensor) not in part.fetched:
                home = _torch.data_of(tensor)
                copy, ready = mover.fetch(home)
                part.fetched[id(tensor)] = tensor, home, copy
                part.arrivals.append(ready)

    def _wait(self, part: _Slice) -> None:
        while part.arrivals:
            self._mover.wait(part.arrivals.pop())

    def _run(self, part: _Slice) -> None:
        self._wait(part)
        try:
            _use_copies(part)
            for parameter in part.parameters:
                parameter.grad = self._gradients[parameter]
            type(self._optimizer).step(self._optimizer)
        finally:
            for parameter in part.parameters:
                self._gradients[parameter], parameter.grad = parameter.grad, None
            self._release_replaced(part)
            self._put_back(part)

    def _put_back(self, part: _Slice) -> None:
        mover, fetched = self._mover, part.fetched
        for parameter in part.parameters:
            is_away, gradient = self._weights.lives_on_host(parameter), self._gradients[parameter]
            for tensor in self._tensors_of(parameter):
                _, home, _ = fetched.pop(id(tensor), (None, None, None))
                if mover.is_lower(tensor) or (home is None and not is_away):
                    continue
                data = _torch.data_of(tensor)
                is_stale = tensor is not gradient or self._changes_gradients
                if home is None or _layout(home) != _layout(data):
                    home, is_stale = mover.lower_like(data, is_lasting=True), True
                if is_stale:
                    mover.send(data, home)
                _torch.set_data(tensor, home)

    def _release_replaced(self, part: _Slice) -> None:
        """Their successors may need their host memory, though the user may still hold them."""
        kept = {id(it) for parameter in part.parameters for it in self._tensors_of(parameter)}
        for key in part.fetched.keys() - kept:
            _torch.set_data(*part.fetched.pop(key)[:2])

    def _restore_gradients(self) -> None:
        for parameter, gradient in self._gradients.items():
            parameter.grad = gradient


def _use_copies(part: _Slice) -> None:
    for tensor, _, copy in part.fetched.values():
        _torch.set_data(tensor, copy)


def _layout(tensor: Tensor) -> object:
    return tensor.shape, tensor.stride(), tensor.dtype
