"""Lets a step that also logs be run in pieces: what it would log is joined, and logged once."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from .._batch.tree import Tree
from .._core import DoesNotFit
from . import joining
from .guest import Guest


class _Loss:
    """Stands for the loss among the values."""


class _Result:
    """Stands for a tensor that a call will return once it is made."""

    def __init__(self, call: int, leaf: int) -> None:
        self.call, self.leaf = call, leaf


class Samples:
    """Stands for the number of samples in the whole batch."""


class Joiner:
    """For a function of a piece that returns a loss, or nothing in evaluation, and any values.

    Calls that it has put off, and what it has appended to the lists of `owner`, count as values.
    Tensors among them are joined exactly. If a scalar does not add up, as a perplexity does not,
    scalars are from then on averaged over the pieces instead, as Python's floats always are.
    """

    def __init__(self, owner: object, trains: bool) -> None:
        self._owner, self._trains = owner, trains
        self._is_exact = True
        self._has_scalars = False
        self._fixed: set[Any] = set()  # lists that have not had an item for each sample
        self._put_off: list[Any] = []
        self._stand_ins: dict[int, tuple[Tensor, _Result]] = {}
        self._piece: Any = None

    @property
    def samples(self) -> int:
        """Of the piece that is running."""
        sized = (one for one in Tree(self._piece, "batch").leaves if getattr(one, "ndim", 0))
        return len(next(sized, [0]))

    def put_off(self, target: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
        self._put_off.append((target, dict(enumerate(args)), kwargs))

    def stand_in(self, result: Any) -> Any:
        """For what the call that was put off last will return."""
        for leaf, one in enumerate(Tree(result, "result").leaves):
            if isinstance(one, Tensor):
                self._stand_ins[id(one)] = one, _Result(len(self._put_off) - 1, leaf)
        return result

    @contextmanager
    def collecting(self) -> Iterator[list[Any]]:
        """Gives a list that at the end has the calls that were put off."""
        lists = [(one, len(one)) for one in vars(self._owner).values() if type(one) is list]
        calls = self._put_off = []
        try:
            yield calls
        finally:
            for one, length in lists:
                if len(one) > length:
                    self.put_off(one.extend, one[length:])
                    del one[length:]
            self._put_off = []

    def run(self, guest: Guest, batch: Any, function: Callable[[Any], Any]) -> tuple[Any, Any]:
        """Makes the calls, and gives the loss and the values."""
        self._guest, self._function = guest, function
        self._pieces: dict[int, list[Any]] = {}
        self._tree: Tree | None = None
        try:
            try:
                return self._run(batch)
            except DoesNotFit:
                if not (self._is_exact and self._has_scalars):
                    raise
            self._is_exact = False
            return self._run(batch)
        finally:
            del self._guest, self._function, self._pieces, self._tree

    def _run(self, batch: Any) -> tuple[Any, Any]:
        # Two functions, so that the governor learns each apart.
        guest, function = self._guest, self._exactly if self._is_exact else self._roughly
        loss, (tensors, _) = (guest.loss if self._trains else guest.map)(batch, function)
        assert self._tree is not None
        joined, rows = iter(tensors), guest.rows
        pieces = [self._pieces[i + 1] for i in range(len(rows))] if guest.is_split else []

        def join(index: int, one: Any) -> Any:
            if one is Tensor:
                return next(joined)
            if one is _Loss or one is Samples:
                return loss if one is _Loss else sum(map(len, rows))
            if not pieces:
                return one
            is_by_rows = joining.is_listing(one) and (len(pieces[0]), index) not in self._fixed
            how = joining.by_rows if is_by_rows else joining.as_one
            return how([piece[index] for piece in pieces], rows)

        leaves = [join(*pair) for pair in enumerate(self._pieces[0])]
        if guest.obstacle and self._has_scalars:
            self._is_exact = False
        values, calls = self._tree.build(leaves)
        results: list[list[Any]] | None = [] if _Result in map(type, leaves) else None
        for target, args, kwargs in calls:
            args, kwargs = _filled((args, kwargs), results)
            result = target(*args.values(), **kwargs)
            if results is not None:
                results.append(Tree(result, "result").leaves)
        return loss, _filled(values, results)

    def _exactly(self, piece: Any) -> Any:
        return self._call(piece)

    def _roughly(self, piece: Any) -> Any:
        return self._call(piece)

    def _call(self, piece: Any) -> tuple[Any, Any]:
        self._piece = piece
        try:
            with self.collecting() as calls:
                loss, values = self._function(piece)
            return loss, self._keep(loss, values, calls)
        finally:
            self._piece = None
            self._stand_ins.clear()

    def _keep(self, loss: Any, values: Any, calls: list[Any]) -> tuple[list[Tensor], str]:
        """Gives what the governor is to join, and keeps the rest."""
        tree = Tree((values, calls), "values")
        tensors, kept, count = [], [], len(tree.leaves)
        form = str(count)  # the governor splits only if every piece gives the same
        for index, one in enumerate(tree.leaves):
            if not isinstance(one, Tensor):
                kept.append(one)
                if joining.is_listing(one):
                    if len(one) != self.samples:
                        self._fixed.add((count, index))
                    form += f" {len(one) if (count, index) in self._fixed else 'each'}"
            elif one is loss:
                kept.append(_Loss)
            elif id(one) in self._stand_ins:
                kept.append(self._stand_ins[id(one)][1])
            elif one.ndim or self._is_exact or not one.is_floating_point():
                self._has_scalars |= not one.ndim
                tensors.append(one.detach())
                kept.append(Tensor)
            else:
                kept.append(one.detach())
        tree.replace([None] * count)
        self._tree = tree
        self._pieces[0] = self._pieces[self._guest.pieces_begun] = kept
        return tensors, form


def _filled(values: Any, results: list[list[Any]] | None) -> Any:
    if results is None:
        return values
    tree = Tree(values, "values")
    found = [results[it.call][it.leaf] if isinstance(it, _Result) else it for it in tree.leaves]
    return tree.build(found)
