"""Sums the ranks' gradients, in a sequence of collectives that no failure changes.

DDP's own reducer cannot survive a backward pass that fails halfway.
"""

from collections import deque
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .. import _torch

_BUCKET_BYTES = 16 << 20
_BUFFERS = 3


@dataclass
class _Part:
    parameter: Tensor
    rows: Any
    offset: int  # in elements


class _Bucket:
    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype
        self.parts: list[_Part] = []
        self.elements = 0


def _buckets_for(parameters: list[Tensor]) -> list[_Bucket]:
    """In the order in which a backward pass usually reaches them."""
    buckets: list[_Bucket] = []
    filling: dict[torch.dtype, _Bucket] = {}
    for one in reversed(parameters):
        most = _BUCKET_BYTES // one.itemsize
        cuts: list[Any] = [...]
        if one.numel() > most:
            rows = max(most * len(one) // one.numel(), 1)
            cuts = [slice(begin, begin + rows) for begin in range(0, len(one), rows)]
        for cut in cuts:
            elements, bucket = one.detach()[cut].numel(), filling.get(one.dtype)
            if bucket is None or bucket.elements + elements > most:
                buckets.append(bucket := _Bucket(one.dtype))
                filling[one.dtype] = bucket
            bucket.parts.append(_Part(one, cut, bucket.elements))
            bucket.elements += elements
    return buckets


class Reducer:
    """Its buffers are there from the start, so a rank without any memory can still take part."""

    def __init__(self, parameters: list[Tensor], device: torch.device, group: Any) -> None:
        self.parameters = parameters
        self._group = group
        self._buckets = _buckets_for(parameters)
        self._places: dict[Tensor, list[int]] = {one: [] for one in parameters}
        for index, bucket in enumerate(self._buckets):
            for part in bucket.parts:
                self._places[part.parameter].append(index)
        size_bytes = max((one.elements * one.dtype.itemsize for one in self._buckets), default=0)
        self._buffers = [
            torch.empty(size_bytes, dtype=torch.uint8, device=device)
            for _ in range(min(_BUFFERS, len(self._buckets)))
        ]
        self._flying: deque[tuple[Any, list[Tensor], list[Tensor]]] = deque()
        self._hooks: list[Any] = []
        self.begin(1.0)

    def begin(self, factor: float) -> None:
        """Each rank's gradients count so many times."""
        self._factor = factor
        self._sent = 0
        #: What was sent is no longer this rank's gradient, so every rank must start again.
        self.is_spoiled = False

    def overlap(self, is_safe: bool) -> None:
        """Call it before each backward pass that may be the step's last."""
        self.stop_overlapping()
        self.is_spoiled |= self._sent > 0
        if is_safe and not self.is_spoiled:
            self._missing = [len(one.parts) for one in self._buckets]
            # On the graph's nodes, which must be kept alive, since a split suspends tensors' hooks.
            nodes = [(torch.autograd.graph.get_gradient_edge(p).node, p) for p in self.parameters]
            self._hooks = [
                (node.register_hook(partial(self._arrived, p)), node) for node, p in nodes
            ]

    def stop_overlapping(self) -> None:
        while self._hooks:
            self._hooks.pop()[0].remove()

    def _arrived(self, parameter: Tensor, *_: object) -> None:
        for index in self._places[parameter]:
            self._missing[index] -= 1
            # Reentrant checkpointing can reach a shared weight twice.
            self.is_spoiled |= index < self._sent or parameter.grad is None
        while not self.is_spoiled and self._missing[self._sent : self._sent + 1] == [0]:
            self._send(self._buckets[self._sent])

    def finish(self, is_in_vain: bool = False) -> None:
        """Unless it is in vain, every parameter must have a gradient."""
        self.stop_overlapping()
        self.is_spoiled |= is_in_vain
        while self._sent < len(self._buckets):
            self._send(self._buckets[self._sent])
        while self._flying:
            self._land()

    def _send(self, bucket: _Bucket) -> None:
        if len(self._flying) == len(self._buffers):
            self._land()
        buffer = self._buffers[self._sent % len(self._buffers)]
        with torch.no_grad(), _torch.unobserved():
            flat = buffer[: bucket.elements * bucket.dtype.itemsize].view(bucket.dtype)
            gradients, places = [], []
            for part in () if self.is_spoiled else bucket.parts:
                assert part.parameter.grad is not None
                gradients.append(one := part.parameter.grad[part.rows])
                places.append(flat[part.offset : part.offset + one.numel()].view(one.shape))
            if gradients:
                _torch.copy_each(places, gradients)
            if self._factor != 1:
                flat.mul_(self._factor)
            work = dist.all_reduce(flat, group=self._group, async_op=True)
        self._sent += 1
        self._flying.append((work, gradients, places))

    def _land(self) -> None:
        work, gradients, places = self._flying.popleft()
        work.wait()
        if gradients and not self.is_spoiled:
            _torch.copy_each(gradients, places)
