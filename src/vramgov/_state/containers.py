"""Compares the containers that a walk has saved with what they hold now, and puts them back."""

import contextvars
import functools
import threading
from collections import OrderedDict, deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
from torch import Tensor, nn

from .. import _torch
from .._core import RecordKind, Walk
from .origin import Origin, origin_of_class, origin_of_code

_PLAIN = {int, float, complex, bool, str, bytes, type(None)}
_UNSET: Any = object()
_DEEPEST = 8


@dataclass
class Change:
    place: str  # for people
    digest: int  # of the plain values that are new there
    tensors: list[Tensor] = field(default_factory=list)  # stored there, or written in place


class Difference:
    """Between what one container held and what it holds, but for vramgov's and FSDP's doing."""

    def __init__(self, walk: Walk, index: int) -> None:
        self._walk, self._index = walk, index
        self._kind, self._container, self._owner, _, _ = walk.describe(index)
        self._before: Any
        self._now: Any
        self.keys: list[Any] = []
        saved, current = walk.contents(index, now=False), walk.contents(index, now=True)
        if self._kind is RecordKind.sequence:
            self._before, self._now = saved[1], current[1]
            self.is_real = not (
                isinstance(self._container, set) and _same_set(saved[1], current[1])
            )
            return
        self._before, self._now = dict(zip(*saved, strict=True)), dict(zip(*current, strict=True))
        is_instance = self._kind is RecordKind.attributes and type(self._owner) is not ModuleType
        self._has_order = is_instance or self._kind is RecordKind.dict
        is_reordered = self._has_order and saved[0] != current[0]
        is_reordered = is_reordered and self._before.keys() == self._now.keys()
        for key in self._before | self._now:
            old, new = self._before.get(key, _UNSET), self._now.get(key, _UNSET)
            if old is new:
                continue
            if not self._is_left_alone(key, old, new):
                self.keys.append(key)
                if self._kind is RecordKind.tensor and isinstance(new, dict):
                    self._now[key] = dict(new)  # torch keeps the table, so it is emptied instead
            elif new is _UNSET:
                del self._before[key]
            else:
                self._before[key] = new
        self.is_real = bool(self.keys) or is_reordered

    def _is_left_alone(self, key: Any, old: Any, new: Any) -> bool:
        if self._kind is RecordKind.tensor and key != "requires_grad":  # a table of hooks
            is_first = self._before["requires_grad"] and isinstance(new, dict)
            return not is_first or all(map(_is_ours, new.values()))
        if self._kind is RecordKind.parts and key == "referent":
            return True
        is_lazy = old is _UNSET and self._kind is not RecordKind.dict
        is_library = self._kind is RecordKind.parts and issubclass(
            type(self._owner), ModuleType | type
        )
        lazy_kinds = ModuleType | type if is_library else ModuleType
        if is_lazy and (
            issubclass(type(new), lazy_kinds) or str(key).startswith(_torch.CACHE_PREFIXES)
        ):
            return True
        is_sharded = _torch.is_shard(old) and isinstance(new, nn.Parameter)
        is_sharded |= _torch.is_shard(new) and isinstance(old, nn.Parameter)
        return is_sharded or _is_ours(old) or _is_ours(new)

    def changes(self) -> Iterator[Change]:
        if self._kind is RecordKind.sequence:
            added = [
                (position, value)
                for position, value in enumerate(self._now)
                if position >= len(self._before) or not _is_equal(self._before[position], value)
            ]
            if added or len(self._now) != len(self._before):
                yield self._change(place_of(self._walk, self._index), [len(self._now), added])
            return
        for key in self.keys:
            new = self._now.get(key, _UNSET)
            if not _is_equal(self._before.get(key, _UNSET), new):
                yield self._change(name_in(self._walk, self._index, key), new)
        if not self.keys:
            yield self._change(place_of(self._walk, self._index), [*self._now])

    def _change(self, place: str, value: Any) -> Change:
        tensors: list[Tensor] = []
        return Change(place, hash(_summary(value, self._walk, tensors, {}, 0)), tensors)

    def undo(self) -> None:
        self._put(self._before)

    def redo(self) -> None:
        self._put(self._now)

    def _put(self, contents: Any) -> None:
        """Through the built-in types' own methods, so that no code of a subclass runs."""
        container = self._container
        if self._kind is RecordKind.sequence:
            base: Any = next(kind for kind in (list, deque, set) if isinstance(container, kind))
            base.clear(container)
            (set.update if base is set else base.extend)(container, contents)
        elif self._has_order:
            base = OrderedDict if isinstance(container, OrderedDict) else dict
            if [*base.keys(container)] != [*contents]:
                base.clear(container)
            for key, value in contents.items():
                base.__setitem__(container, key, value)
        else:
            for key in self.keys:
                self._put_one(key, contents.get(key, _UNSET))

    def _put_one(self, key: str, value: Any) -> None:
        container, kind = self._container, self._kind
        if kind is RecordKind.tensor:
            _torch.put_tensor_field(container, key, None if value is _UNSET else value)
        elif isinstance(container, contextvars.ContextVar):
            container.set(None if value is _UNSET else value)  # only its token could unset it
        elif isinstance(container, dict | threading.local):
            table = container if isinstance(container, dict) else vars(container)
            if value is _UNSET:
                dict.pop(table, key, None)
            else:
                dict.__setitem__(table, key, value)
        else:
            base: Any = type if issubclass(type(container), type) else object
            name = "cell_contents" if kind is RecordKind.cell else key
            if value is _UNSET:
                base.__delattr__(container, name)
            else:
                base.__setattr__(container, name, value)


def differences(walk: Walk) -> list[Difference]:
    found = (Difference(walk, index) for index in walk.changed())
    return [difference for difference in found if difference.is_real]


def place_of(walk: Walk, index: int) -> str:
    _, container, _, parent, key = walk.describe(index)
    name = name_in(walk, parent, key)
    return f"the {type(container).__name__} {name}" if not isinstance(container, Tensor) else name


def name_in(walk: Walk, index: int, key: Any) -> str:
    """Of what the record `index` holds under `key`."""
    if index < 0:
        return "that was passed in"
    kind, _, owner, parent, own_key = walk.describe(index)
    if kind in (RecordKind.cell, RecordKind.global_name):
        return f"`{own_key}`"
    if kind is RecordKind.links:
        return f"`{key}`" if key else f"among the defaults of {owner.__name__}()"
    if kind is RecordKind.dict and own_key in _torch.MODULE_TABLES and isinstance(key, str):
        return name_in(walk, parent, key)
    if kind is RecordKind.sequence:
        return f"an item of {name_in(walk, parent, own_key)}"
    if kind is RecordKind.dict:
        shown = repr(key) if type(key) in _PLAIN else "..."
        return f"{name_in(walk, parent, own_key)}[{shown}]"
    if kind is RecordKind.tensor:
        return f"{name_in(walk, parent, own_key)}.{key}"
    is_named = issubclass(type(owner), type | ModuleType | FunctionType)
    return f"{(owner if is_named else type(owner)).__name__}.{key}"


def _is_ours(value: Any) -> bool:
    while type(value) in (functools.partial, MethodType):
        value = value.func if type(value) is functools.partial else value.__func__
    if type(value) is FunctionType:
        return origin_of_code(value.__code__.co_filename, value.__globals__) is Origin.VRAMGOV
    if type(value) in _PLAIN or issubclass(type(value), Tensor):
        return False
    is_machinery = callable(value) or isinstance(value, dict)
    return is_machinery and origin_of_class(type(value)) is Origin.VRAMGOV


def _is_equal(old: Any, new: Any) -> bool:
    return old is new or (type(old) is type(new) and type(old) in _PLAIN and old == new)


def _same_set(before: list[Any], now: list[Any]) -> bool:
    return {*map(id, before)} == {*map(id, now)}


def _summary(
    value: Any, walk: Walk, tensors: list[Tensor], seen: dict[int, Any], depth: int
) -> Any:
    """The plain values within something new. Its tensors are collected, and never read."""
    kind = type(value)
    if kind in _PLAIN or issubclass(kind, np.generic):
        return repr(value)
    if issubclass(kind, Tensor):
        tensors.append(value)
        return "tensor"
    if issubclass(kind, np.ndarray):
        return value.shape, value.tobytes()
    if walk.record_of(value) >= 0 or issubclass(kind, type | ModuleType):
        return id(value)
    if id(value) in seen or depth > _DEEPEST:
        return kind.__name__
    seen[id(value)] = value
    if issubclass(kind, dict):
        items = [item for pair in dict.items(value) for item in pair]
    elif issubclass(kind, list | tuple | set | frozenset | deque):
        items = list(value)
    elif kind is FunctionType:
        return value.__code__
    else:
        items = [item for pair in getattr(value, "__dict__", {}).items() for item in pair]
    return kind.__name__, *(_summary(item, walk, tensors, seen, depth + 1) for item in items)
