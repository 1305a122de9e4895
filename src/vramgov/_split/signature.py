"""Tells whether a function still runs the operators that were checked."""

import functools
from collections.abc import Callable, Hashable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.nn import functional as F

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
    hashes = [_hash_of(hasher, hasher.start, op) for op in (empty.sin, empty.sin, empty.cos)]
    return hasher if hashes[0] == hashes[1] != hashes[2] else None


@functools.cache
def exact_hash() -> _core.OperatorHash | None:
    """The same hasher, if it can read the operators' arguments too."""
    if (hasher := quick_hash()) is None:
        return None
    known, other = (torch.empty(0, 0, dtype=torch.float32, device="cpu") for _ in range(2))
    addresses = _torch.addresses(known)
    probes = {
        2: partial(known.permute, [0, 1]),
        4: partial(F.pad, known, [0, 0], "constant", 0.5),
        7: partial(known.new_full, [0, 0], 1j, dtype=torch.cfloat, device="cpu", pin_memory=False),
    }
    for arguments, op in probes.items():
        if not _hash_of(hasher, partial(hasher.start_probe, *addresses, arguments), op):
            return None
    calls = [
        *(partial(known.sum, [dim], keepdim) for dim in (0, 0, 1) for keepdim in (False, True)),
        *(partial(torch.cat, [one]) for one in (known, other)),
        *(partial(known.clamp_min, least) for least in (0.5, 0.75)),
    ]
    hashes = [_hash_of(hasher, partial(hasher.start_exact, addresses), one) for one in calls]
    return hasher if hashes[:2] == hashes[2:4] and len(set(hashes)) == len(calls) - 2 else None


def _hash_of(hasher: _core.OperatorHash, start: Callable[[], None], op: Callable[[], Any]) -> int:
    with _torch.unobserved():
        start()
        try:
            op()
        finally:
            value = hasher.stop()
    return value
