"""Averages the ranks' gradients, in a sequence of collectives that no failure changes.

DDP's own reducer cannot survive a backward pass that fails halfway, nor take gradients that are in
host memory.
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
from .._core import Error
from .watchdog import Watchdog

_BUCKET_BYTES = 16 << 20
_BUFFERS = 3


class Reducer:
    """Its buffers are there from the start, so a rank without any memory can still take part."""

    def __init__(
        self,
        parameters: list[Tensor],
        sparse: set[Tensor],
        device: torch.device,
        group: Any,
        watchdog: Watchdog,
    ) -> None:
        self._parameters, self._sparse = parameters, sparse
        self._group, self._watchdog = group, watchdog
        self._is_gloo = _torch.is_gloo(group, device)
        types = list(dict.fromkeys(parameter.dtype for parameter in parameters))
        forms = []
        for parameter in parameters:
            rows = max(len(parameter), 1) if parameter.ndim else 1
            row_bytes = 0 if parameter in sparse else parameter.nbytes // rows
            forms.append(_core.GradientForm(types.index(parameter.dtype), row_bytes, rows))
        self._buckets = _core.Buckets(forms, _BUCKET_BYTES, group.size())
        layout = self._buckets.all()
        size_bytes = max((bucket.size_bytes for bucket in layout), default=0)
        buffers = [
            torch.empty(size_bytes, dtype=torch.uint8, device=device)
            for _ in range(min(_BUFFERS, len(layout)))
        ]
        self._views = [
            self._lay_out(bucket, buffers[index % _BUFFERS]) for index, bucket in enumerate(layout)
        ]
        self._in_flight: deque[tuple[Any, list[Tensor], list[Tensor]]] = deque()
        #: Whether the ranks have agreed to send every bucket before their next exchange.
        self.is_in_round = False
        #: Whether a bucket leaves as soon as the backward pass has completed it.
        self.sends_early = False
        #: The parameters in the order in which their gradients came in the last backward pass.
        self.arrivals: dict[Tensor, None] = {}
        # On the graph's nodes, which must be kept alive, since a split suspends tensors' hooks.
        nodes = [torch.autograd.graph.get_gradient_edge(tensor).node for tensor in parameters]
        hooks = [
            node.register_hook(partial(_on_gradient, weakref.ref(self), index))
            for index, node in enumerate(nodes)
        ]
        self.close = weakref.finalize(self, _unhook, hooks, nodes)

    @property
    def is_spoiled(self) -> bool:
        return self._buckets.is_spoiled

    @property
    def can_overlap(self) -> bool:
        """Judging by the last backward pass. A lone bucket has nothing left to overlap with."""
        return len(self._views) > 1 and not self._buckets.has_repeats

    def distinct_buckets(self) -> dict[Hashable, Tensor]:
        return {(flat.dtype, len(flat)): flat for flat, _, _ in self._views}

    def begin_step(self) -> None:
        self._buckets.begin_round()

    def begin_backward(self) -> None:
        self._buckets.begin_backward()
        self.arrivals.clear()

    def begin_second_round(self, spoiled_ranks: int) -> None:
        self._buckets.begin_second_round(spoiled_ranks)

    def fill_missing_gradients(self) -> list[bool]:
        """Gives the sums a place on every rank. Returns which parameters had a gradient."""
        if self._buckets.is_outdated:
            raise Error(
                "A gradient changed after it had been sent to the other ranks. The backward pass "
                "has begun to reach a parameter twice: use checkpoint(use_reentrant=False)."
            )
        used = [parameter.grad is not None for parameter in self._parameters]
        for parameter in () if all(used) else self._parameters:
            if parameter.grad is None:
                zeros_like = _sparse_zeros_like if parameter in self._sparse else torch.zeros_like
                parameter.grad = zeros_like(parameter)
        return used

    def finish_round(self) -> None:
        """Sends the remaining buckets, and waits for all."""
        self.is_in_round = self.sends_early = False
        with self._guard():
            self._send(everything=True)
            while self._in_flight:
                self._receive()

    def spoil_round(self) -> None:
        """After a failed attempt, lets the other ranks finish theirs."""
        self._buckets.spoil()
        self.finish_round()

    def finish_step(self, used: list[bool]) -> None:
        """Averages the sparse gradients, and drops those that no rank has `used`."""
        if all(used) and not self._sparse:
            return
        for parameter, is_used in zip(self._parameters, used, strict=True):
            if not is_used:
                parameter.grad = None
            elif parameter in self._sparse and parameter.grad is not None:
                with self._guard():
                    dist.all_reduce(parameter.grad.div_(self._group.size()), group=self._group)

    def note_gradient(self, index: int) -> None:
        parameter = self._parameters[index]
        if parameter.grad is None:  # an autograd function may give none
            return
        self.arrivals[parameter] = None
        if self._buckets.arrived(index) and self.sends_early:
            with self._guard():
                self._send(everything=False)

    def _lay_out(
        self, bucket: _core.Bucket, buffer: Tensor
    ) -> tuple[Tensor, list[tuple[Tensor, slice | None]], list[Tensor]]:
        """The bucket's part of the buffer, the rows of each parameter in it, and their places."""
        sources, places, parts = [], [], bucket.parts
        flat = buffer[: bucket.size_bytes].view(self._parameters[parts[0].gradient].dtype)
        for part in parts:
            parameter = self._parameters[part.gradient]
            is_whole = not parameter.ndim or part.end_row - part.begin_row == len(parameter)
            rows = None if is_whole else slice(part.begin_row, part.end_row)
            sources.append((parameter, rows))
            shape = parameter.shape if rows is None else parameter.detach()[rows].shape
            place = flat[part.offset_bytes // parameter.itemsize :][: shape.numel()]
            places.append(place.view(shape))
        return flat, sources, places

    @contextmanager
    def _guard(self) -> Iterator[None]:
        with self._watchdog.guard("The all-reduce of the gradients"), _torch.unobserved():
            try:
                yield
            except BaseException:
                # An abort in the middle of a message would keep gloo's threads from ending.
                while self._in_flight:
                    with suppress(Exception):
                        self._wait(self._in_flight.popleft()[0])
                raise

    def _send(self, everything: bool) -> None:
        while (index := self._buckets.take(everything)) >= 0:
            if len(self._in_flight) == _BUFFERS:
                self._receive()
            flat, sources, places = self._views[index]
            gradients = [] if self.is_spoiled else [_rows_of(*source) for source in sources]
            if weight := self._buckets.weight(index):
                _torch.copy_each(places, gradients)
                flat.mul_(weight)
            else:
                flat.zero_()
            work = dist.all_reduce(flat, group=self._group, async_op=True)
            self._in_flight.append((work, gradients, places))

    def _wait(self, work: Any) -> None:
        if self._is_gloo:
            self._watchdog.wait_for_gloo(work)
        else:
            work.wait()

    def _receive(self) -> None:
        work, gradients, places = self._in_flight.popleft()
        self._wait(work)
        if not self.is_spoiled:
            _torch.copy_each(gradients, places)


def _rows_of(parameter: Tensor, rows: slice | None) -> Tensor:
    assert parameter.grad is not None
    return parameter.grad if rows is None else parameter.grad[rows]


def _sparse_zeros_like(parameter: Tensor) -> Tensor:
    indices = parameter.new_empty((1, 0), dtype=torch.long)
    values = parameter.new_empty((0, *parameter.shape[1:]))
    return torch.sparse_coo_tensor(indices, values, parameter.shape, check_invariants=False)


def _unhook(hooks: list[Any], _nodes: list[Any]) -> None:
    for hook in hooks:
        hook.remove()


def _on_gradient(reference: "weakref.ref[Reducer]", index: int, *_: object) -> None:
    if reducer := reference():
        reducer.note_gradient(index)
