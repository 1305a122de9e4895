"""The optimizer's step, and securing its memory before it starts."""

import copy
import inspect
import math
import warnings
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from . import _torch
from ._job import Rig
from ._oom import release_frames

# Times the gradients' size: more than any of torch's optimizers takes for state and temporaries.
_GENEROUS = 8
# What Adam takes, for an optimizer that cannot be rehearsed.
_USUAL = 3
_REHEARSED_ELEMENTS = 1 << 21


class Lack(Exception):
    def __init__(self, needed_bytes: int, phase: str) -> None:
        super().__init__()
        self.needed_bytes, self.phase = needed_bytes, phase


class Update:
    def __init__(self, rig: Rig, optimizer: Optimizer, max_grad_norm: float | None) -> None:
        self._rig = rig
        self._optimizer = optimizer
        self._max_grad_norm = max_grad_norm
        self._temporary_bytes: dict[tuple[int, int], int] = {}  # by `_situation`
        self._claimed_at: int | None = None  # the count of releases when memory was last claimed
        closure = inspect.signature(type(optimizer).step).parameters.get("closure")
        self.needs_closure = closure is not None and closure.default is closure.empty

    def prepare(self, limit_bytes: int) -> Tensor | None:
        """Unscales and clips the gradients, and returns their norm. Changes nothing else."""
        rig, norm = self._rig, None
        self._updated = [one for one in rig.gradients.optimized if one.grad is not None]
        if not self.needs_closure:
            self._secure(limit_bytes)
        if self._max_grad_norm is not None:
            try:
                if rig.scaler is not None:
                    rig.scaler.unscale_(self._optimizer)
                norm = torch.nn.utils.clip_grad_norm_(self._updated, self._max_grad_norm)
            except BaseException:
                if rig.scaler is not None:
                    _torch.forget_unscaling(rig.scaler, self._optimizer)
                raise
        return norm

    def apply(self, closure: Callable[[], Tensor] | None = None) -> None:
        memory, scaler = self._rig.memory, self._rig.scaler
        if closure is not None:
            self._optimizer.step(closure)  # type: ignore[arg-type]
            return
        before = memory.usage().allocated_bytes
        if scaler is None:
            self._optimizer.step()
        else:
            scaler.step(self._optimizer)
            scaler.update()
        usage = memory.usage()
        # A scaler may have skipped the step, and then the peak says nothing.
        temporary_bytes = usage.peak_bytes - max(usage.allocated_bytes, before)
        if memory.exact and (scaler is None or temporary_bytes > self._largest_bytes() // 2):
            known = self._temporary_bytes.get(self._situation(), 0)
            self._temporary_bytes[self._situation()] = max(known, temporary_bytes)

    def _situation(self) -> tuple[int, int]:
        """State is made at a parameter's first step, after which these stay the same."""
        return len(self._updated), len(self._optimizer.state)

    def _largest_bytes(self) -> int:
        return max((one.nbytes for one in self._updated), default=0)

    def _secure(self, limit_bytes: int) -> None:
        memory = self._rig.memory
        usage = memory.usage()
        room_bytes = limit_bytes - usage.allocated_bytes
        needed_bytes = self._temporary_bytes.get(self._situation())
        measured = needed_bytes is not None
        if needed_bytes is None:
            gradient_bytes = sum(one.nbytes for one in self._updated)
            needed_bytes = _USUAL * gradient_bytes
            if room_bytes < _GENEROUS * gradient_bytes:
                needed_bytes = self._rehearse() or needed_bytes
        if needed_bytes > room_bytes:
            raise Lack(usage.allocated_bytes + needed_bytes, "optimizer step")

        # On a card, room is not possession: blocks in torch's cache are safe from neighbours, and
        # claiming them shows whether fragmentation leaves enough.
        if self._rig.device.type == "cuda" and not (
            measured and usage.releases == self._claimed_at
        ):
            self._claim(needed_bytes)
            self._claimed_at = memory.usage().releases

    def _claim(self, needed_bytes: int) -> None:
        sizes = sorted((one.nbytes for one in self._updated if one.nbytes), reverse=True)
        rounds = math.ceil(needed_bytes / max(sum(sizes), 1))
        blocks = []
        for size in sizes * rounds:
            if needed_bytes > 0:
                size = min(size, needed_bytes)
                blocks.append(torch.empty(size, dtype=torch.uint8, device=self._rig.device))
                needed_bytes -= size

    def _rehearse(self) -> int | None:
        """Steps a copy of the optimizer on shrunken parameters, and scales up what that took."""
        memory, optimizer = self._rig.memory, self._optimizer
        elements = sum(one.numel() for one in self._updated)
        shrink = max(elements / _REHEARSED_ELEMENTS, 8)
        random_state = self._rig.state.random_state()
        try:
            small = {id(one): _shrunken(one, shrink) for one in self._rig.gradients.optimized}
            twin = copy.deepcopy(optimizer, small | {id(optimizer.state): defaultdict(dict)})
            before = memory.usage().allocated_bytes
            memory.restart_peak()
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                twin.step()
                twin.step()  # some take more once they have state
            peak_bytes = memory.usage().peak_bytes - before
        except (
            Exception
        ) as error:  # a wrapper that does not survive copying, or no room even for this
            release_frames(error)
            return None
        finally:
            random_state.restore()
        if not memory.exact:
            return None
        small_elements = sum(small[id(one)].numel() for one in self._updated)
        state_bytes = sum(_bytes_in(optimizer.state.get(one, {}), one) for one in self._updated)
        return max(int(peak_bytes * elements / max(small_elements, 1)) - state_bytes, 1)


def _shrunken(parameter: Tensor, by: float) -> Tensor:
    side = by ** (1 / max(sum(size > 8 for size in parameter.shape), 1))
    shape = [size if size <= 8 else math.ceil(size / side) for size in parameter.shape]
    gradient = parameter.grad
    small = parameter.new_ones([0] * parameter.ndim if gradient is None else shape)
    small.requires_grad_(parameter.requires_grad)
    if gradient is not None:
        small.grad = torch.ones_like(small)
        if gradient.is_sparse:
            small.grad = small.grad.to_sparse(gradient.sparse_dim())
    return small


def _bytes_in(state: dict[str, Any], parameter: Tensor) -> int:
    tensors = [one for one in state.values() if isinstance(one, Tensor)]
    return sum(one.nbytes for one in tensors if one.device == parameter.device)
