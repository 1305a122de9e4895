"""What the model's modules refer to at one moment."""

import operator
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from torch import Tensor, nn

from . import _torch


class Change(NamedTuple):
    module: nn.Module
    name: str
    value: Any  # the new one
    registered: bool  # as a parameter or a buffer


class Attributes:
    """Shallow: a list that a module appends to is still the same list."""

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        self._tables = [
            (module, table, dict(table))
            for module in modules
            for table in (vars(module), *_torch.tensor_tables(module))
        ]
        # Assigning to `.data` gives a tensor another storage without running any operator.
        self._data = [
            (module, name, tensor, tensor.data)
            for module, table, _ in self._tables
            if table is not vars(module)
            for name, tensor in table.items()
            if type(tensor) in (Tensor, nn.Parameter)
        ]

    def changes(self) -> Iterator[Change]:
        for module, table, saved in self._tables:
            if _differs(table, saved):
                for name, value in table.items():
                    if name not in saved or value is not saved[name]:
                        yield Change(module, name, value, table is not vars(module))
        for module, name, tensor, data in self._data:
            if _has_moved(tensor, data):
                yield Change(module, name, tensor, registered=True)

    def restore(self) -> None:
        for _, table, saved in self._tables:
            if _differs(table, saved):
                for name in table.keys() - saved.keys():
                    del table[name]
                table.update(saved)
        for _, _, tensor, data in self._data:
            if _has_moved(tensor, data):
                tensor.data = data


def _differs(table: dict[str, Any], saved: dict[str, Any]) -> bool:
    return len(table) != len(saved) or not all(map(operator.is_, table.values(), saved.values()))


def _has_moved(tensor: Tensor, data: Tensor) -> bool:
    return not tensor.is_sparse and _torch.storage_id(tensor) != _torch.storage_id(data)
