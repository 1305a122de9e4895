"""Sums the ranks' gradients, in a sequence of collectives that no failure changes.

DDP's own reducer cannot survive a backward pass that fails halfway.
"""

import weakref
from collections import deque
from collections.abc import Hashable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .. import _core, _torch
from .._torch import in_place
from .watchdog import Watchdog

_BUCKET_BYTES = 16 << 20
_BUFFERS = 3


class Reducer:
    """Its buffers are there from the start, so a rank without any memory can still take part."""

    def __init__(
        self,
        parameters: list[Tensor],
        device: torch.device,
        group: Any,
        trade: in_place.Trade | None,
        watchdog: Watchdog,
    ) -> None:
        self.parameters = parameters
        self._group, self._watchdog = group, watchdog
        self._is_gloo = _torch.is_gloo(group, device)
        types = list(dict.fromkeys(one.dtype for one in parameters))
        rows = [max(len(one), 1) if one.ndim else 1 for one in parameters]
        forms = [
            _core.GradientForm(types.index(one.dtype), one.nbytes // count, count)
            for one, count in zip(parameters, rows, strict=True)
        ]
        self.buckets = _core.Buckets(forms, _BUCKET_BYTES)
        layout = self.buckets.all()
        size_bytes = max((one.size_bytes for one in layout), default=0)
        # A lone bucket has no backward pass left to overlap with, so it takes the quickest way.
        self._trade = trade if len(layout) == 1 and size_bytes else None
        row_bytes = 16 * -(-size_bytes // (16 * group.size()))
        if self._trade:
            size_bytes = row_bytes * (group.size() + 1)  # a row for each rank, and one to receive
        buffers = [
            torch.empty(size_bytes, dtype=torch.uint8, device=device)
            for _ in range(min(_BUFFERS, len(layout)))
        ]
        self._views = [self._lay_out(one, buffers[i % _BUFFERS]) for i, one in enumerate(layout)]
        if self._trade:
            grid = buffers[0].zero_().view(-1, row_bytes).view(self._views[0][0].dtype)
            self._rows, self._received = grid[:-1], grid[-1]
        self._flying: deque[tuple[Any, list[Tensor], list[Tensor]]] = deque()
        self._factor = 1.0
        # On the graph's nodes, which must be kept alive, since a split suspends tensors' hooks.
        nodes = [torch.autograd.graph.get_gradient_edge(one).node for one in parameters]
        hooks = [
            node.register_hook(partial(_arrived, weakref.ref(self), index))
            for index, node in enumerate(nodes)
        ]
        self.close = weakref.finalize(self, _unhook, hooks, nodes)

    def _lay_out(
        self, bucket: _core.Bucket, buffer: Tensor
    ) -> tuple[Tensor, list[tuple[Tensor, slice | None]], list[Tensor]]:
        """The bucket's part of the buffer, the rows of each parameter in it, and their places."""
        sources, places, parts = [], [], bucket.parts
        flat = buffer[: bucket.size_bytes].view(self.parameters[parts[0].gradient].dtype)
        for part in parts:
            one = self.parameters[part.gradient]
            is_whole = not one.ndim or part.end_row - part.begin_row == len(one)
            sources.append((one, None if is_whole else slice(part.begin_row, part.end_row)))
            shape = one.shape if is_whole else one.detach()[sources[-1][1]].shape
            places.append(flat[part.offset_bytes // one.itemsize :][: shape.numel()].view(shape))
        return flat, sources, places

    def distinct_buckets(self) -> dict[Hashable, Tensor]:
        return {(flat.dtype, len(flat)): flat for flat, _, _ in self._views}

    def begin(self, factor: float, is_first_round: bool) -> None:
        """Each rank's gradients count so many times."""
        self._factor = factor
        self.buckets.begin_round(is_first_round)

    def overlap(self, is_safe: bool) -> None:
        """Call it before each backward pass that may be the step's last."""
        self.buckets.before_backward(is_safe and not self._trade)

    def finish(self, is_in_vain: bool = False) -> None:
        """Unless it is in vain, every parameter must have a gradient."""
        self.buckets.stop_sending_early()
        self.buckets.is_spoiled |= is_in_vain
        with self._guard():
            self._send(everything=True)
            while self._flying:
                self._land()

    def send_early(self) -> None:
        with self._guard():
            self._send(everything=False)

    @contextmanager
    def _guard(self) -> Iterator[None]:
        with self._watchdog.guard("The all-reduce of the gradients"):
            try:
                yield
            except BaseException:
                # An abort in the middle of a message would keep gloo's threads from ending.
                while self._flying:
                    with suppress(Exception):
                        self._wait(self._flying.popleft()[0])
                raise

    def _send(self, everything: bool) -> None:
        while (index := self.buckets.take(everything)) >= 0:
            if len(self._flying) == _BUFFERS:
                self._land()
            flat, sources, places = self._views[index]
            with _torch.unobserved():
                gradients: list[Any] = [
                    one.grad if rows is None or one.grad is None else one.grad[rows]
                    for one, rows in sources
                ]
                self.buckets.is_spoiled |= any(one is None for one in gradients)
                if not self.buckets.is_spoiled:
                    _torch.copy_each(places, gradients)
                if self._factor != 1:
                    flat.mul_(self._factor)
                self._flying.append((self._start_sum(flat), gradients, places))

    def _start_sum(self, flat: Tensor) -> Any:
        if not self._trade:
            return dist.all_reduce(flat, group=self._group, async_op=True)
        in_place.reduce(self._rows, self._received, dist.ReduceOp.SUM, self._group, self._trade)
        in_place.gather(self._rows, self._group, self._trade)
        return None

    def _wait(self, work: Any) -> None:
        if work is not None and self._is_gloo:
            self._watchdog.wait_for_gloo(work)
        elif work is not None:
            work.wait()

    def _land(self) -> None:
        work, gradients, places = self._flying.popleft()
        self._wait(work)
        if not self.buckets.is_spoiled:
            _torch.copy_each(gradients, places)


def _unhook(hooks: list[Any], _nodes: list[Any]) -> None:
    for hook in hooks:
        hook.remove()


def _arrived(reference: "weakref.ref[Reducer]", index: int, *_: object) -> None:
    if (reducer := reference()) and reducer.buckets.arrived(index):
        reducer.send_early()
