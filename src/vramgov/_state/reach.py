"""The state that some Python code can get at from given values, by the names that it uses."""

import array
import functools
import random
import sys
import threading
from collections import deque
from collections.abc import Iterable, Iterator
from enum import Enum
from types import (
    BuiltinMethodType,
    CodeType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
)
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .. import _torch
from .attributes import MOST_ITEMS, PLAIN, TORCH_TABLES, Container, Contents, Slot, Snapshot

# bitsandbytes names `.data` in conversions that happen once, and those are seen when they do.
_LIBRARIES = {"torch", "bitsandbytes", "vramgov", *sys.stdlib_module_names}
# To use one of these is to change it, and nothing shows that.
_CONSUMED = (Iterator, random.Random, np.random.Generator, np.random.RandomState, torch.Generator)
# A card's backward pass has a thread of its own.
_HIDDEN = (*_CONSUMED, threading.local)
_ARRAYS = (np.ndarray, bytearray, array.array)
_MOST_ARRAY_BYTES = 64 << 20
_LISTS = (nn.Sequential, nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict)


def is_library(module_name: object) -> bool:
    """Their own globals are caches and settings, which a second run does not change."""
    return str(module_name).partition(".")[0] in _LIBRARIES


class Reach:
    """It notes each thing when a name first leads to it, which is before code can change it."""

    def __init__(self, own: Contents) -> None:
        self.snapshot = Snapshot()
        self.tensors: list[Tensor] = []
        self.arrays: list[Any] = []
        self.functions: set[CodeType] = set()  # whose closures it has
        self.has_hidden_state = False
        self._own = own  # which recomputation puts back anyway
        self._seen: dict[int, Any] = {}
        self._slots: set[tuple[int, str]] = set()
        self._names = {"forward", "__call__"}
        self._stored: set[str] = set()
        self._tables: list[dict[str, Any]] = []  # whose values are followed by name
        self._owners: list[Any] = []  # modules' globals and classes, which are too large to copy
        self._due: list[Any] = []

    def add(self, values: Iterable[Any]) -> None:
        self._due += values
        while self._due:
            value = self._due.pop()
            if type(value) not in PLAIN and id(value) not in self._seen:
                self._seen[id(value)] = value
                self._visit(value)

    def add_names(self, names: frozenset[str], stored: frozenset[str]) -> None:
        new = (names - self._names) | (stored - self._stored)
        self._names |= names
        self._stored |= stored
        if new:
            for table in self._tables:
                self._follow(table, new)
            for owner in self._owners:
                self._name_slots(owner, new, self._stored)
            self.add(())

    def add_globals(
        self, table: dict[str, Any], names: frozenset[str], stored: frozenset[str]
    ) -> None:
        self._name_slots(table, names, stored)
        self.add(())

    def _name_slots(self, owner: Any, names: Any, stored: Any) -> None:
        table = vars(owner) if isinstance(owner, type) else owner
        for name in (table.keys() & names) | (names & stored):
            self._slot(Slot(owner, name))

    def _slot(self, slot: Slot) -> None:
        if (key := (id(slot.owner), slot.name)) not in self._slots:
            self._slots.add(key)
            self.snapshot.add(slot)
            self._due += slot.read()

    def _follow(self, table: dict[str, Any], names: Any) -> None:
        self._due += [dict.get(table, name) for name in table.keys() & names]

    def _note(self, container: Container) -> None:
        if container not in self._own:
            self.snapshot.add(container)

    def _table(self, table: dict[str, Any]) -> None:
        self._note(table)
        self._tables.append(table)
        self._follow(table, self._names)

    def _visit(self, value: Any) -> None:
        kind = type(value)  # isinstance() would ask for __class__, which wakes lazy proxies
        if issubclass(kind, Tensor):
            self.tensors.append(value)
            if issubclass(kind, nn.Parameter):
                self._table(vars(value))
        elif issubclass(kind, _ARRAYS):
            self._array(value)
        elif issubclass(kind, _HIDDEN):
            self.has_hidden_state |= not any(value is one for one in self._own.generators)
        elif issubclass(kind, ModuleType):
            if not is_library(vars(value).get("__name__")):
                self._owner(vars(value))
        elif issubclass(kind, type):
            if not is_library(value.__module__):
                self._owner(value)
                self._due += value.__bases__
        elif issubclass(kind, nn.Module):
            self._module(value)
        elif not issubclass(kind, Enum):
            self._function(value)
            self._container(value)
            self._instance(value)

    def _array(self, value: Any) -> None:
        """A mapped data set would be read twice for each block."""
        is_numpy = issubclass(type(value), np.ndarray)
        if is_numpy and not value.flags.writeable:
            return
        if (value if is_numpy else memoryview(value)).nbytes > _MOST_ARRAY_BYTES:
            self.has_hidden_state = True
        else:
            self.arrays.append(value)

    def _owner(self, owner: Any) -> None:
        self._owners.append(owner)
        self._name_slots(owner, self._names, self._stored)

    def _module(self, module: nn.Module) -> None:
        table = vars(module)
        self._note(table)
        children = dict(module.named_children())
        parameters, buffers = _torch.tensor_tables(module)
        self._note(buffers)
        named = {name: table[name] for name in table.keys() - TORCH_TABLES - {"_buffers"}}
        self._tables.append(named | children | dict(parameters.items()))
        self._follow(self._tables[-1], self._names)
        self._due += type(module), *buffers.values(), *_torch.forward_hooks(module)
        if isinstance(module, _LISTS):
            self._due += *children.values(), *parameters.values()

    def _function(self, value: Any) -> None:
        kind = type(value)
        if kind is FunctionType and not is_library(value.__globals__.get("__name__")):
            self.functions.add(value.__code__)
            for cell in value.__closure__ or ():
                self._slot(Slot(cell))
            self._due += *(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()
            self._table(vars(value))
        elif kind in (MethodType, BuiltinMethodType, staticmethod, classmethod):
            self._due += getattr(value, "__self__", None), getattr(value, "__func__", None)
        elif kind is functools.partial:
            self._due += value.func, *value.args, *value.keywords.values()
        elif kind is property:
            self._due += value.fget, value.fset

    def _container(self, value: Any) -> None:
        kind = type(value)
        if issubclass(kind, dict | list | set | deque):
            self._note(value)
        if issubclass(kind, dict | list | set | deque | tuple) and len(value) <= MOST_ITEMS:
            self._due += value.values() if issubclass(kind, dict) else value

    def _instance(self, value: Any) -> None:
        kind = type(value)
        if kind.__module__.partition(".")[0] in ("builtins", "logging", "queue", "vramgov"):
            return  # other threads change some of these; their use is seen by its calls
        self._due.append(kind)
        if type(table := getattr(value, "__dict__", None)) is dict:
            self._table(table)
        for base in kind.__mro__:
            for name, member in vars(base).items() if "__slots__" in vars(base) else ():
                if type(member) is MemberDescriptorType:
                    self._slot(Slot(value, name))
