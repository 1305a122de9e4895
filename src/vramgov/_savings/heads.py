"""The calls of output layers in one iteration."""

import weakref
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from .. import _core, _torch
from .copies import WeightCopies
from .logits import Head, Logits
from .profiling_store import ProfilingStore

_LOSS_TENSORS = 4  # of the size of the logits, that a whole cross-entropy holds at once


class HeadCalls:
    """`index` is a call's place among the iteration's block calls."""

    def __init__(
        self, copies: WeightCopies, profiler: _core.Profiler | None, store: ProfilingStore | None
    ) -> None:
        self._copies, self._profiler, self._store = copies, profiler, store
        self._open: list[tuple[int, nn.Module, Head, Callable[[], Any], int]] = []

    def may_be_lazy(self, layer: Any, args: Any) -> bool:
        if [*map(type, args)] != [Tensor]:
            return False
        logits_bytes = args[0].shape[:-1].numel() * layer.out_features * max(args[0].itemsize, 4)
        return not (self._store and self._store.can_skip_saving(0, _LOSS_TENSORS * logits_bytes))

    def lazy_logits(
        self,
        layer: nn.Module,
        hidden: Tensor,
        index: int,
        is_eager: bool,
        on_result: Callable[[Tensor], None],
    ) -> Tensor:
        """`on_result` gets each tensor through which a backward pass may reach the layer."""
        head = Head(layer, self._copies.on_device, hidden)
        head.is_eager, head.on_result = is_eager, on_result
        logits = Logits.of(head, hidden)
        on_result(logits)
        self._open.append((index, layer, head, weakref.ref(logits), logits.numel()))
        if self._profiler:
            self._profiler.end_call(0)
        return logits

    def reached(self, index: int) -> None:
        """By the backward pass."""
        for place, _, head, _, _ in self._open:
            head.is_spent |= place == index and not _torch.keeps_graph()

    def discard(self) -> None:
        self._open.clear()

    def close(self) -> None:
        """At the end of the backward pass."""
        store = self._store
        while self._open:
            if head := self._close(*self._open.pop())():
                head.outlive_the_step(store.copy_of if store else self._copies.mover.copy_aside)

    def _close(
        self, index: int, layer: nn.Module, head: Head, logits: Any, elements: int
    ) -> weakref.ref[Head]:
        """The result is dead unless the caller still has logits."""
        if self._profiler and not head.is_read:
            weight, logits_bytes = head.weights[0], elements * head.dtype.itemsize
            whole = _core.Head(
                head.loss_bytes,
                logits_bytes * head.is_widened,
                logits_bytes * (logits() is not None),
                weight.numel() * head.dtype.itemsize * (weight.dtype != head.dtype),
                self._copies.tied_bytes(layer, weight),
                head.eager_weight_bytes,
                head.eager_row_bytes,
                2 * elements * weight.shape[1],
            )
            self._profiler.chunked(index, whole)
        return weakref.ref(head)
