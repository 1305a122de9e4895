"""Tensors that have a shape and no memory, and the shapes of operators' results."""

import threading
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .modes import Schema

_MOST_KNOWN_CALLS = 1 << 16
_META = torch.device("meta")
_thread = threading.local()


class View(NamedTuple):
    """Stands for a tensor: two with the same view hold the same values."""

    storage: int
    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    dtype: torch.dtype


class HollowTensor(Tensor):
    """A dispatch mode answers for every operator on it."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    stands_for: View

    @classmethod
    def __torch_dispatch__(cls, *_: Any, **__: Any) -> Any:
        raise RuntimeError(
            "This tensor has no values: vramgov made it to trace the loss function, which kept it "
            'in a place that cannot be restored. Pass split="never" to turn tracing off.'
        )


def hollow_tensor(view: View, device: torch.device) -> HollowTensor:
    tensor = Tensor._make_wrapper_subclass(
        HollowTensor, view.sizes, view.strides, view.offset, dtype=view.dtype, device=device
    )
    tensor.stands_for = view
    return tensor


def restride(tensor: HollowTensor, view: View) -> None:
    """For an operator such as `squeeze_`."""
    with torch._C._DisableTorchDispatch(), torch._C._AutoDispatchBelowADInplaceOrView():
        tensor.as_strided_(view.sizes, view.strides, view.offset)
    tensor.stands_for = view


def is_abstract_run() -> bool:
    """Whether this thread's operators compute nothing, so that no tensor needs saving or moving."""
    return getattr(_thread, "is_abstract", False)


@contextmanager
def abstract_run() -> Iterator[None]:
    _thread.is_abstract = True
    try:
        yield
    finally:
        _thread.is_abstract = False


_results: dict[Hashable, Any] = {}


def result_shapes(schema: Schema, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The operator's result, with a `View` of storage 0 for each tensor. Tensors are given as
    such views too. Most of torch's shape functions are slow, so their answers are kept."""
    key = id(schema.op), _frozen(args), _frozen([*kwargs.items()]), torch.get_default_dtype()
    if key not in _results:
        if len(_results) == _MOST_KNOWN_CALLS:
            _results.clear()
        options = {name: _on_meta(value) for name, value in kwargs.items() if name != "pin_memory"}
        if "device" in schema.arguments[len(args) :]:
            options["device"] = _META
        with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
            _results[key] = _as_views(schema.op(*_on_meta(args), **options))
    return _results[key]


def returns_nothing(schema: Schema) -> bool:
    return not schema.op._schema.returns  # type: ignore[attr-defined]


def _frozen(values: Any) -> Hashable:
    """1, 1.0 and True are equal, and give results of different types."""
    frozen: list[Any] = []
    for value in values:
        kind = type(value)
        if kind is list or kind is tuple:
            frozen.append(_frozen(value))
        else:
            frozen.append((kind, value) if kind is float or kind is bool else value)
    return tuple(frozen)


def _on_meta(value: Any) -> Any:
    if type(value) is View:
        reach = sum(max(size - 1, 0) * step for size, step in zip(*value[1:3], strict=True))
        base = torch.empty(value.offset + reach + 1, dtype=value.dtype, device=_META)
        return base.as_strided(value.sizes, value.strides, value.offset)
    if type(value) in (list, tuple):
        return [_on_meta(item) for item in value]
    return _META if isinstance(value, torch.device) else value


def _as_views(result: Any) -> Any:
    if isinstance(result, Tensor):
        offset = int(result.storage_offset())
        return View(0, tuple(result.shape), result.stride(), offset, result.dtype)
    if isinstance(result, list | tuple):
        return (list if type(result) is list else tuple)(map(_as_views, result))
    return result


def pin_storage_id(tensor: Tensor) -> object:
    """While the result lives, no other storage gets this one's id, even once it is freed."""
    from torch.multiprocessing.reductions import StorageWeakRef

    return StorageWeakRef(tensor.untyped_storage())


def set_is_compiling(is_compiling: bool) -> None:
    """Libraries read no values while they are compiled, and so run other operators."""
    vars(torch.compiler)["_is_compiling_flag"] = is_compiling
