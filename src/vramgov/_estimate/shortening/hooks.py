"""What rewritten code calls. Until the script has imported torch, each call changes nothing."""

import itertools
import operator
from collections.abc import Callable
from typing import Any

NAME = "__vramgov__"  # of this module among the builtins
shortener: Any = None  # a ScriptHooks
_NUMBERS = (int, float)
_OPERATORS: dict[str, Callable[[Any, Any], Any]] = {
    "Eq": operator.eq,
    "NotEq": operator.ne,
    "Lt": operator.lt,
    "LtE": operator.le,
    "Gt": operator.gt,
    "GtE": operator.ge,
    "In": lambda left, right: left in right,
    "NotIn": lambda left, right: left not in right,
}


def each(iterable: Any, where: str) -> Any:
    """The items of a `for` loop."""
    return iterable if shortener is None else shortener.each(iterable, where)


def rounds(where: str, way_out: str) -> Any:
    """The rounds of a `while` loop."""
    forever = itertools.repeat(None)
    return forever if shortener is None else shortener.each(forever, where, way_out)


def compare(site: tuple[str, ...], left: Any, right: Any) -> Any:
    result = _OPERATORS[site[1]](left, right)
    if shortener is None or type(left) not in _NUMBERS or type(result) is not bool:
        return result
    return shortener.decide(site, left, right, None, result)


def compare_remainder(site: tuple[str, ...], left: Any, period: Any, right: Any) -> Any:
    result = _OPERATORS[site[1]](left % period, right)
    if shortener is None or not (type(left) is type(period) is type(right) is int):
        return result
    return shortener.decide(site, left, right, period, result)


def is_excused() -> bool:
    """An assertion may be about the work that was left out."""
    return shortener is not None and bool(shortener.has_shortened)
