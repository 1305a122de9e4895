"""Tensors of the real shapes that take no memory, and the results of operators on them."""

import itertools
from typing import Any

import torch
from torch import Tensor

from ... import _torch
from ..._batch.tree import tensors_in
from ..._torch import HollowTensor, View

_storages = itertools.count(1)  # no address is so low


class _Layout(tuple[Any, ...]):
    pass


def hollow_like(tensor: Tensor, device: torch.device) -> Tensor:
    if _torch.is_wrapper(tensor):
        inner, rewrap = _torch.unwrap_tensor(tensor)
        return rewrap({name: hollow_like(part, device) for name, part in inner.items()})
    view = View(next(_storages), tuple(tensor.shape), tensor.stride(), 0, tensor.dtype)
    return _torch.hollow_tensor(view, device)


def layouts_in(value: Any) -> Any:
    """An operator's argument, with the layout of each tensor in its place."""
    if isinstance(value, HollowTensor):
        return _Layout(value.stands_for[1:])
    if isinstance(value, Tensor):
        return _Layout((tuple(value.shape), value.stride(), value.storage_offset(), value.dtype))
    if isinstance(value, list | tuple):
        return tuple(map(layouts_in, value))
    return None if isinstance(value, torch.Generator) else value


def result_views(schema: _torch.Schema, given: dict[str, Any]) -> Any:
    """Shape functions are slow and their answers are kept, so numbers that change from step to
    step are left out where they cannot matter."""
    is_elementwise = schema.pointwise or schema.name.startswith("_foreach_")

    def plain(value: Any) -> Any:
        if type(value) is _Layout:
            return View(0, *value)
        if type(value) is tuple:
            return [*map(plain, value)]
        return 1.0 if is_elementwise and type(value) is float else value

    return _torch.result_shapes(
        schema, (), {name: plain(layouts_in(given[name])) for name in given}
    )


def hollow_result(schema: _torch.Schema, given: dict[str, Any]) -> Any:
    if schema.returned:
        written = [given[name] for name in schema.returned]
        if schema.is_view:
            _torch.restride(written[0], _view_of(given, result_views(schema, given)))
        return written[0] if len(written) == 1 else tuple(written)
    if _torch.returns_nothing(schema):
        return None
    devices = [tensor.device for tensor in tensors_in(given)]
    others = (device for device in devices if device.type != "cpu")
    device = given.get("device") or next(others, torch.device("cpu"))

    def made(result: Any) -> Any:
        if type(result) is not View:
            return type(result)(map(made, result)) if isinstance(result, list | tuple) else result
        view = _view_of(given, result) if schema.is_view else View(next(_storages), *result[1:])
        return _torch.hollow_tensor(view, device)

    return made(result_views(schema, given))


def _view_of(given: dict[str, Any], result: View) -> View:
    """`set_` takes the storage of its source."""
    source: HollowTensor = given.get("source", next(iter(given.values())))
    return View(source.stands_for.storage, *result[1:])
