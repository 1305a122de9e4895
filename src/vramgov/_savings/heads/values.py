"""The memory that lazy logits share with their views, once it is needed."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from ..._core import Error
from ..._trace.callers import own_operators
from .evaluation import whole
from .terms import Formula


@contextmanager
def own_work(has_graph: bool) -> Iterator[None]:
    """Outside inference mode, since a formula's tensors may yet be saved for a backward pass."""
    with torch.inference_mode(False), torch.set_grad_enabled(has_graph), own_operators():
        yield


class Values:
    """Those of a detached view have an `origin`, whose graph they do not keep alive."""

    def __init__(self, formula: Formula, origin: "Values | None" = None) -> None:
        self.formula = formula
        self.real: Tensor | None = None
        self.version = 0  # a formula from before it last rose may be out of date
        self.origin: Callable[[], Values | None] = weakref.ref(origin) if origin else lambda: None
        self._detached: weakref.WeakSet[Values] = weakref.WeakSet()
        self._written_views: list[Formula] = []
        self._node: Any = None
        if origin:
            origin._detached.add(self)

    def __call__(self) -> Tensor:
        if self.real is None:
            with own_work(has_graph=True):
                origin = self.origin()
                self.real = (
                    origin._part(origin().detach(), self.formula) if origin else self._make()
                )
            self._node = self.real.grad_fn
            self._may_change()
        return self.real

    def write(self, formula: Formula) -> None:
        """It is that of the logits, or of one of their views, after a write in place."""
        self.version += 1
        self._may_change()
        if formula.like is self.formula.like:
            self.formula, self._written_views = formula, []
        else:
            self._written_views.append(formula)

    def require_unwritten(self, version: int) -> None:
        is_written = self.real is not None and self.real.grad_fn is not self._node
        if is_written or version != self.version:
            raise Error(
                "Logits were changed in place and given to an autograd.Function, which vramgov's "
                "chunked loss cannot follow. Give it a .clone() of them."
            )

    def _make(self) -> Tensor:
        real = whole(self.formula)
        for view in self._written_views:
            self._part(real, view).copy_(whole(view))
        for head, _ in self.formula.term.heads():
            head.tally.is_read |= 2 * real.numel() > head.elements
        return real

    def _part(self, real: Tensor, view: Formula) -> Tensor:
        offset = view.like.storage_offset() - self.formula.like.storage_offset()
        return real.as_strided(view.like.shape, view.like.stride(), offset)

    def _may_change(self) -> None:
        """From now on the detached views must get their values from here."""
        for values in self._detached:
            values.origin, values.version = lambda: self, values.version + 1
