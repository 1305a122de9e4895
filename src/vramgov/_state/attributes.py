"""What modules and containers refer to at one moment, so that it can be compared and put back."""

import operator
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from enum import Enum
from types import CellType
from typing import Any, NamedTuple

from torch import Generator, Tensor, nn

from .. import _torch

DEEPEST = 6
MOST_ITEMS = 4096
PLAIN = {int, float, bool, str, bytes, type(None)}
# torch's own tables in each module, which a forward pass leaves alone.
TORCH_TABLES = vars(nn.Module()).keys() - {"_buffers", "training"}


class Slot(NamedTuple):
    """One name in a class, a table of globals or an object with slots, or a closure's cell."""

    owner: Any
    name: str = "cell_contents"

    def read(self) -> list[Any]:
        """Empty if it is unset."""
        owner, name = self
        table = vars(owner) if isinstance(owner, type) else owner
        if isinstance(owner, type | dict):
            return [table[name]] if name in table else []
        with suppress(AttributeError, ValueError):
            return [getattr(owner, name)]
        return []

    def write(self, values: list[Any]) -> None:
        owner, name = self
        if isinstance(owner, dict):
            owner.update({name: values[0]}) if values else owner.pop(name)
        elif values:
            (setattr if isinstance(owner, type | CellType) else object.__setattr__)(
                owner, name, values[0]
            )
        else:
            delattr(owner, name)


Container = Slot | dict[Any, Any] | list[Any] | set[Any] | deque[Any]


class Snapshot:
    """Shallow: it has the contents of the containers that it was given, and of no others."""

    def __init__(self, containers: Iterable[Container] = ()) -> None:
        self._copies: dict[int, tuple[Container, Any]] = {
            id(one): (one, _copy(one)) for one in containers
        }

    def __contains__(self, container: object) -> bool:
        return id(container) in self._copies

    @property
    def containers(self) -> list[Container]:
        return [one for one, _ in self._copies.values()]

    def add(self, container: Container) -> None:
        self._copies[id(container)] = container, _copy(container)

    def changed(self) -> list[tuple[Any, Any]]:
        """Containers, each with what it had."""
        return [pair for pair in self._copies.values() if _differs(*pair)]

    def restore(self) -> None:
        for container, saved in self.changed():
            _put(container, saved)


class Contents(Snapshot):
    """Of modules' attributes and of other values, through lists, dictionaries and plain objects."""

    def __init__(self, modules: Iterable[nn.Module], values: Iterable[Any] = ()) -> None:
        super().__init__()
        self.tensors: list[Tensor] = []
        self.generators: list[Generator] = []
        for table in map(vars, modules):
            self.add(table)
            self._walk([table[name] for name in table.keys() - TORCH_TABLES], 1)
        self._walk(values, 0)

    def _walk(self, values: Iterable[Any], depth: int) -> None:
        for value in values:
            if type(value) in PLAIN:
                continue
            if isinstance(value, Tensor):
                self.tensors.append(value)
                continue
            if isinstance(value, Generator):
                self.generators.append(value)
            if not (isinstance(value, dict | list | tuple | Enum) or callable(value)):
                value = getattr(value, "__dict__", None)
            if not isinstance(value, dict | list | tuple) or value in self:
                continue
            if len(value) <= MOST_ITEMS and depth < DEEPEST:
                if not isinstance(value, tuple):
                    self.add(value)
                self._walk(value.values() if isinstance(value, dict) else value, depth + 1)


def tensors_within(*values: Any) -> list[Tensor]:
    return Contents((), values).tensors


class Change(NamedTuple):
    module: nn.Module
    name: str
    value: Any  # the new one
    registered: bool  # as a parameter or a buffer


class Attributes(Snapshot):
    """Of modules' own tables: a list that a module appends to is still the same list."""

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        tables = [
            (one, table) for one in modules for table in (vars(one), *_torch.tensor_tables(one))
        ]
        super().__init__(table for _, table in tables)
        self._module_of = {id(table): module for module, table in tables}
        # Assigning to `.data` gives a tensor another storage without running any operator.
        self._data = [
            (module, name, tensor, _torch.data_of(tensor))
            for module, table in tables
            if table is not vars(module)
            for name, tensor in table.items()
            if type(tensor) in (Tensor, nn.Parameter)
        ]

    def changes(self) -> Iterator[Change]:
        for table, saved in self.changed():
            module = self._module_of[id(table)]
            for name, value in table.items():
                is_new = name not in saved or value is not saved[name]
                if is_new and not _torch.is_shard(saved.get(name)):  # FSDP swaps those
                    yield Change(module, name, value, table is not vars(module))
        for module, name, tensor, data in self._data:
            if _has_moved(tensor, data):
                yield Change(module, name, tensor, registered=True)

    def restore(self) -> None:
        super().restore()
        for _, _, tensor, data in self._data:
            if _has_moved(tensor, data):
                _torch.set_data(tensor, data)


def _copy(container: Container) -> Any:
    if isinstance(container, Slot):
        return container.read()
    if isinstance(container, dict):
        return container.copy() if type(container) is dict else dict(container.items())
    return list(container)


def _differs(container: Any, saved: Any) -> bool:
    if isinstance(container, dict):
        if container.keys() != saved.keys():
            return True
        container, saved = container.values(), saved.values()
    elif isinstance(container, Slot):
        container = container.read()
    return len(container) != len(saved) or not all(map(operator.is_, container, saved))


def _put(container: Any, saved: Any) -> None:
    if isinstance(container, Slot):
        container.write(saved)
    elif isinstance(container, dict):
        if [*container] != [*saved]:
            container.clear()
        for key, value in saved.items():
            container[key] = value
    else:
        container.clear()
        (container.update if isinstance(container, set) else container.extend)(saved)


def _has_moved(tensor: Tensor, data: Tensor) -> bool:
    return not tensor.is_sparse and _torch.storage_id(tensor) != _torch.storage_id(data)
