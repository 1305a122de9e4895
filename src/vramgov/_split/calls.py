"""Plain descriptions of operator calls, which keep no activation alive."""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _torch

LONGEST_LITERAL = 1024
_RESHAPES = {"view", "_unsafe_view"}


class View(NamedTuple):
    """Stands for a tensor: two with the same view hold the same values."""

    storage: int
    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    dtype: torch.dtype


def view_of(tensor: Tensor) -> View:
    if tensor.layout != torch.strided or tensor.is_nested:
        return View(id(tensor), (tensor.numel(),), (1,), 0, tensor.dtype)
    offset = int(tensor.storage_offset())
    return View(
        _torch.storage_id(tensor), tuple(tensor.shape), tensor.stride(), offset, tensor.dtype
    )


@dataclass(frozen=True)
class Call:
    schema: _torch.Schema
    arguments: dict[str, Any]  # a View for each tensor that the function made or was given
    outputs: tuple[View, ...]
    literals: Hashable

    def inputs(self) -> Iterator[tuple[str, Any]]:
        """Its tensors and views, with the names of their arguments."""
        for name, value in self.arguments.items():
            for item in value if type(value) is list else (value,):
                if isinstance(item, (Tensor, View)):
                    yield name, item


def tensors_in(result: Any) -> Iterator[Tensor]:
    if isinstance(result, Tensor):
        yield result
    elif isinstance(result, (list, tuple)):
        for item in result:
            yield from tensors_in(item)


def literal_values(schema: _torch.Schema, given: dict[str, Any]) -> list[Any] | None:
    """The numbers of a small `torch.tensor(...)`."""
    tensor = given.get("self")
    if schema.name != "lift_fresh" or type(tensor) is not Tensor or not tensor.is_cpu:
        return None
    if tensor.numel() > LONGEST_LITERAL:
        return None
    values = tensor.tolist()
    return values if isinstance(values, list) else [values]


def numbers(schema: _torch.Schema, given: dict[str, Any]) -> list[float]:
    """The Python numbers that a call computes with."""
    values = literal_values(schema, given) if schema.name == "lift_fresh" else None
    if values is None or given["self"].ndim:
        values = [given[name] for name in schema.numbers]
    return [float(value) for value in values if type(value) in (int, float)]


def any_batch_size(schema: _torch.Schema, given: dict[str, Any]) -> dict[str, Any]:
    """The arguments, with the leading size of a reshape left open."""
    size = given.get("size")
    if schema.name in _RESHAPES and size and -1 not in size:
        return given | {"size": [-1, *size[1:]]}
    return given


def literals(schema: _torch.Schema, given: dict[str, Any]) -> Hashable:
    """Everything about a call but its tensors."""
    return _frozen([*any_batch_size(schema, given).values(), literal_values(schema, given)])


def _frozen(value: Any) -> Hashable:
    if isinstance(value, (list, tuple)):
        return tuple(map(_frozen, value))
    return Tensor if isinstance(value, Tensor) else repr(value)
