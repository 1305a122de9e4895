"""Looks through a loop's batches on the host for the largest one, and a typical one."""

import copy
import enum
import math
import time
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from ..._batch.tree import Tree, tensors_in
from ..._core import InvalidInput

_MOST_LARGEST = 3
_MOST_FIELDS = 8
_TOTAL, _SQUARED = "all elements", "elements times length"
_ALIKE = 0.99
_REPEATS = 3


class Role(enum.Enum):
    """Which batch a round gets. A number stands for one of the largest."""

    NEXT = enum.auto()
    TYPICAL = enum.auto()
    LAST = enum.auto()


@dataclass
class Scan:
    largest: list[Any] = field(default_factory=list)  # each by another measure
    typical: Any = None
    last: Any = None
    seen: int = 0
    is_complete: bool = False
    has_ceiling: bool = False

    def batch_for(self, role: Role | int) -> Any:
        if isinstance(role, int) and self.largest:
            return _copy(self.largest[role % len(self.largest)])
        return _copy(self.last if role is Role.LAST else self.typical)


def scan(batches: Iterable[Any], seconds: float) -> Scan:
    found, deadline = Scan(is_complete=True), time.monotonic() + seconds
    best: dict[Hashable, tuple[dict[Hashable, int], Any]] = {}
    typical: dict[Hashable, int] = {}
    totals: list[int] = []
    total = 0
    for batch in batches:
        sizes = measure(batch)
        for key, size in sizes.items():
            if key not in best or size > best[key][0][key]:
                best[key] = sizes, batch
        totals.append(sizes.get(_TOTAL, 0))
        total += totals[-1]
        mean = total / len(totals)
        if len(totals) == 1 or abs(totals[-1] - mean) < abs(typical.get(_TOTAL, 0) - mean):
            typical, found.typical = sizes, batch
        found.last = batch
        if time.monotonic() > deadline:
            found.is_complete = False
            break
    chosen = [typical]
    for key, (sizes, batch) in best.items():
        share = 1 if key == _TOTAL else _ALIKE
        if all(other.get(key, 0) < share * sizes[key] for other in chosen):
            chosen.append(sizes)
            found.largest.append(batch)
    del found.largest[_MOST_LARGEST:]
    found.seen, found.has_ceiling = len(totals), has_ceiling(totals)
    return found


def has_ceiling(sizes: Sequence[int]) -> bool:
    """Whether the largest came early and again and again, as under a limit on the length."""
    least = _ALIKE * max(sizes, default=0)
    places = [at for at, size in enumerate(sizes) if size >= least]
    return len(places) >= _REPEATS and 2 * places[0] < len(sizes)


def measure(batch: Any) -> dict[Hashable, int]:
    """Empty for an item without data, such as a number. Each field counts as if it were padded."""
    try:
        tree = Tree(batch, "batch", into_objects=True)
    except InvalidInput:
        return {}
    paths: Any = tree.structure
    fields = defaultdict(list)
    total = squared = 0
    for path, leaf in zip(paths, tree.leaves, strict=True):
        if shape := _shape_of(leaf):
            elements = math.prod(shape)
            total += elements
            squared += elements * max(shape[1:] or shape)
            fields[path[:1]].append(elements)
    if not fields:
        return {}
    padded = {key: len(sizes) * max(sizes) for key, sizes in fields.items()}
    if len(padded) > _MOST_FIELDS:  # they are samples
        padded = {(): len(padded) * max(padded.values())}
    return {_TOTAL: total, _SQUARED: squared, **padded}


def samples_in(batch: Any) -> int:
    return next((len(tensor) for tensor in tensors_in(batch) if tensor.dim()), 0)


def _shape_of(leaf: Any) -> tuple[int, ...]:
    if isinstance(leaf, str):
        return (len(leaf),)
    if isinstance(leaf, list | tuple) and leaf:
        if any(isinstance(item, str) for item in leaf):
            return len(leaf), max(len(str(item)) for item in leaf)
        return (len(leaf),) if isinstance(leaf, list) else ()
    shape = getattr(leaf, "shape", ())
    return tuple(shape) if isinstance(shape, tuple) else ()


def _copy(batch: Any) -> Any:
    """The script may change its batch. Tensors on the device are shared, or they would count."""
    tensors = tensors_in(batch, into_objects=True)
    shared = {id(tensor): tensor for tensor in tensors if not tensor.is_cpu or not tensor.is_leaf}
    views = {id(tensor): tensor.clone() for tensor in tensors if id(tensor) not in shared}
    try:
        return copy.deepcopy(batch, shared | views)
    except Exception:  # it holds a file, say
        return batch
