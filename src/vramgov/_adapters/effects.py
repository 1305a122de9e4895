"""Lets a step that also logs be run in pieces: what it would log is joined, and logged once."""

import numbers
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from .._core import DoesNotFit
from .._tree import Tree
from .guest import Guest

_MISSING = object()


@contextmanager
def replaced(holder: object, **attributes: Any) -> Iterator[None]:
    before = {name: vars(holder).get(name, _MISSING) for name in attributes}
    vars(holder).update(attributes)
    try:
        yield
    finally:
        for name, one in before.items():
            if one is _MISSING:
                del vars(holder)[name]
            else:
                vars(holder)[name] = one


class Joiner:
    """For a function of a piece that returns a loss, or nothing in evaluation, and any values.

    Tensors among the values are joined exactly. If a scalar does not add up, as a perplexity does
    not, scalars are from then on averaged over the pieces instead, as Python's numbers always are.
    """

    def __init__(self, trains: bool) -> None:
        self._trains = trains
        self._is_exact = True
        self.was_split = False

    def run(self, guest: Guest, batch: Any, function: Callable[[Any], Any]) -> tuple[Any, Any]:
        self._function = function
        self._calls: list[tuple[int, list[Any]]] = []
        self._tree: Tree | None = None
        try:
            try:
                return self._run(guest, batch)
            except DoesNotFit:
                if not (self._is_exact and self._has_scalars):
                    raise
            self._is_exact = False
            return self._run(guest, batch)
        finally:
            del self._function, self._calls, self._tree

    _has_scalars = False

    def _run(self, guest: Guest, batch: Any) -> tuple[Any, Any]:
        # Two functions, so that the governor learns each apart.
        function = self._exactly if self._is_exact else self._roughly
        if self._trains:
            loss, tensors = guest.loss(batch, function)
        else:
            loss, tensors = guest.map(batch, function)
        pieces, note = guest.last_run
        self.was_split = note != "whole" and not note.startswith("whole:")
        assert self._tree is not None
        joined = iter(tensors)
        calls = self._calls[-len(pieces) :]
        leaves = [
            next(joined) if one is Tensor else loss if one is _Loss else _mean(calls, index)
            for index, one in enumerate(calls[-1][1])
        ]
        if note.startswith("whole:") and self._has_scalars:
            self._is_exact = False
        return loss, self._tree.build(leaves)

    def _exactly(self, piece: Any) -> Any:
        return self._call(piece)

    def _roughly(self, piece: Any) -> Any:
        return self._call(piece)

    def _call(self, piece: Any) -> tuple[Any, list[Tensor]]:
        loss, values = self._function(piece)
        tree = Tree(values, "values")
        tensors, kept = [], []
        for one in tree.leaves:
            if not isinstance(one, Tensor):
                kept.append(one)
            elif one is loss:
                kept.append(_Loss)
            elif one.ndim or self._is_exact:
                self._has_scalars |= not one.ndim
                tensors.append(one.detach())
                kept.append(Tensor)
            else:
                kept.append(one.detach())
        # Built anew, so that it holds none of this piece's tensors.
        self._tree = Tree(tree.build([None] * len(kept)), "values")
        sized = (one for one in Tree(piece, "batch").leaves if getattr(one, "ndim", 0))
        self._calls.append((len(next(sized, [0])), kept))
        return loss, tensors


class _Loss:
    """Stands for the loss among the values."""


def _mean(calls: list[tuple[int, list[Any]]], index: int) -> Any:
    last = calls[-1][1][index]
    is_fraction = isinstance(last, numbers.Real) and not isinstance(last, numbers.Integral)
    if not (is_fraction or torch.is_tensor(last)) or len({len(one) for _, one in calls}) > 1:
        return last
    values = [(samples, one[index]) for samples, one in calls]
    if all(one is last or (is_fraction and one == last) for _, one in values):
        return last
    return sum(samples * one for samples, one in values) / sum(samples for samples, _ in values)
