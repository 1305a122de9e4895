"""Tells whether a function still runs the operators that were checked."""

import functools
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Any

import torch

from .. import _core, _torch

# These come and go with a piece's size.
_INCIDENTAL = {"view", "_unsafe_view", "_reshape_alias", "squeeze", "unsqueeze", "expand"}
_INCIDENTAL |= {"clone", "alias", "detach"}
# The options that decide whether an operator keeps samples apart, and how it reduces them.
_TELLING = {"dim", "dims", "dim0", "dim1", "keepdim", "reduction", "ignore_index", "rounding_mode"}
_TELLING |= {"train", "training", "scale_grad_by_freq"}


class Signature:
    def __init__(self) -> None:
        self._calls: list[Hashable] = []

    def add(self, schema: _torch.Schema, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if schema.name.startswith("profiler::"):
            return
        if schema.name in _INCIDENTAL or (schema.name == "slice" and not _shortens(*args)):
            return
        self._calls.append(id(schema.op))
        if not _TELLING.isdisjoint(schema.options):
            given = schema.bind(args, kwargs)
            self._calls.append(str([given[name] for name in schema.options if name in _TELLING]))

    def value(self, ordered: bool) -> int:
        """Without order, loops over samples or experts look the same however often they turn."""
        return hash(tuple(self._calls) if ordered else frozenset(self._calls))


def _shortens(tensor: torch.Tensor, dim: int = 0, *bounds: int | None) -> bool:
    start, end, step = (*bounds, None, None, None)[:3]
    return len(range(tensor.shape[dim])[start:end:step]) < tensor.shape[dim]


@functools.cache
def quick_hash() -> _core.OperatorHash | None:
    """A cheap hash of the operators' names, unless this torch's callbacks are not as expected."""
    try:
        hasher = _core.OperatorHash(str(Path(torch.__file__).parent / "lib" / "libtorch_cpu.so"))
    except _core.Error:
        return None
    empty = torch.empty(0, device="cpu")
    hashes = [_hash_of(hasher, op) for op in (empty.sin, empty.sin, empty.cos)]
    return hasher if hashes[0] == hashes[1] != hashes[2] else None


def _hash_of(hasher: _core.OperatorHash, op: Callable[[], Any]) -> int:
    with _torch.unobserved():
        hasher.start()
        try:
            op()
        finally:
            value = hasher.stop()
    return value
