"""Joins Python's own values, which the governor does not see, from the pieces of a batch."""

from collections.abc import Sequence
from numbers import Integral, Real
from typing import Any

import numpy as np
from torch import Tensor

Rows = Sequence[Sequence[int]]  # of each piece


def is_listing(value: Any) -> bool:
    return isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim > 0)


def by_rows(parts: Sequence[Any], rows: Rows) -> Any:
    """For lists or arrays with an item for each sample."""
    order = np.argsort([row for piece in rows for row in piece])
    if isinstance(parts[0], np.ndarray):
        return np.concatenate(parts)[order]
    items = [item for part in parts for item in part]
    return type(parts[0])(items[index] for index in order)


def as_one(parts: Sequence[Any], rows: Rows) -> Any:
    """Whole numbers that differ are taken for counts, and other numbers for means."""
    last = parts[-1]
    if isinstance(last, list | tuple):
        return type(last)(as_one(column, rows) for column in zip(*parts, strict=True))
    if isinstance(last, Real) and all(one == last for one in parts):
        return last
    if isinstance(last, Integral) and not isinstance(last, bool):
        return sum(parts)
    if isinstance(last, float | np.floating | np.ndarray | Tensor):
        sizes = [len(piece) for piece in rows]
        return sum(size * one for size, one in zip(sizes, parts, strict=True)) / sum(sizes)
    return last
