"""Finds the attributes that a program has added to a library's modules and classes."""

import functools
import sys
from collections import deque
from types import CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
from torch import Tensor

from .origin import Origin, origin_of_class, origin_of_code

_NUMBERS = (int, float, complex, np.generic)
_DATA = (str, bytes, type(None), dict, list, set, deque, tuple, SimpleNamespace, np.ndarray, Tensor)


def added_names(holder: ModuleType | type) -> list[str]:
    """Those that hold data, and that the library's own code does not know. Its own attributes are
    caches and settings, which must not be put back."""
    is_module = isinstance(holder, ModuleType)
    table, private = vars(holder), "__" if is_module else "_"
    names = [
        name
        for name, value in [*table.items()]
        if isinstance(name, str) and not name.startswith(private) and _is_state(value)
    ]
    if not names:
        return []
    own = _names_in_module(str(table.get("__name__" if is_module else "__module__")))
    if own is None:  # compiled, so only the value can tell
        return [name for name in names if type(table[name]) in (int, float)]
    exported = table.get("__all__", ())
    return [name for name in names if name not in own and name not in exported]


def _is_state(value: Any) -> bool:
    kind = type(value)
    if kind is FunctionType:
        return origin_of_code(value.__code__.co_filename, value.__globals__) is Origin.USER
    return issubclass(kind, (*_NUMBERS, *_DATA)) or origin_of_class(kind) is Origin.USER


@functools.cache
def _names_in_module(name: str) -> frozenset[str] | None:
    try:
        code = vars(sys.modules[name])["__spec__"].loader.get_code(name)
    except Exception:  # a module may be made by hand, with any loader or none
        return None
    return None if code is None else frozenset(_names_in(code))


def _names_in(code: CodeType) -> set[str]:
    nested = (constant for constant in code.co_consts if isinstance(constant, CodeType))
    return set(code.co_names).union(*map(_names_in, nested))
