"""Calls a function with copies of its offloaded tensors on the device."""

import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from .. import _torch
from . import host_queue

#: What has been derived from a storage in host memory, by its address. A write removes the entry.
derived: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()


def before_write(tensor: Tensor) -> None:
    host_queue.wait_for(tensor)
    if derived:
        derived.pop(_torch.memory_id(tensor), None)


def in_host_memory(tensor: Tensor) -> Tensor:
    """For reading an offloaded tensor as the CPU tensor that it is. Others stay as they are."""
    if not _torch.is_offloaded(tensor):
        return tensor
    host_queue.wait_for(tensor)
    with _torch.without_subclasses():
        return tensor.detach()


def call_on_device(func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """Gradients reach the offloaded tensors, and so does what it writes."""
    copies: dict[Tensor, Tensor] = {}

    def fetch(value: Any) -> Any:
        if _torch.is_offloaded(value) and value not in copies:
            copies[value] = _fetch(value, value.device)
        return copies[value] if _torch.is_offloaded(value) else value

    args, kwargs = _map(fetch, args), _map(fetch, kwargs)
    versions = [*map(_torch.version, copies.values())]
    with _saving_in_host_memory(copies):
        result = func(*args, **kwargs)
    is_unseen = _torch.writes_without_version(func)
    if is_unseen and hasattr(result, "wait"):  # a collective that was to run in the background
        result.wait()
    for (tensor, copy), version in zip(copies.items(), versions, strict=True):
        is_written = _torch.version(copy) != version
        if is_written or is_unseen:
            before_write(tensor)
            with _torch.without_subclasses():
                target, source = (
                    (tensor, copy) if is_written else map(_torch.data_of, (tensor, copy))
                )
                target.copy_(source)
    originals = {id(copy): tensor for tensor, copy in copies.items()}
    if type(result) in (tuple, list):
        return type(result)(originals.get(id(part), part) for part in result)
    return originals.get(id(result), result)


def _map(function: Callable[[Any], Any], value: Any) -> Any:
    """Over the containers in which torch looks for tensors."""
    if isinstance(value, dict):
        return {key: _map(function, item) for key, item in value.items()}
    if isinstance(value, list | tuple) and any(
        isinstance(it, Tensor | list | tuple) for it in value
    ):
        items = [_map(function, item) for item in value]
        return items if isinstance(value, list) else tuple(items)
    return function(value)


def _fetch(tensor: Tensor, device: torch.device) -> Tensor:
    host_queue.wait_for(tensor)
    wants_gradient = torch.is_grad_enabled()
    # An inference tensor has no version that would show a write.
    with torch.inference_mode(False), torch.set_grad_enabled(wants_gradient):
        with _torch.without_subclasses():
            copy: Tensor = Tensor.to(tensor, device, copy=True)
    return copy


def _saving_in_host_memory(copies: dict[Tensor, Tensor]) -> AbstractContextManager[Any]:
    """A penalty on all weights would otherwise hold them all on the device."""
    if not torch.is_grad_enabled() or _torch.is_transformed():
        return nullcontext()
    sources = {
        _torch.memory_id(copy): (tensor, _torch.version(copy))
        for tensor, copy in copies.items()
        if _torch.has_storage(copy)
    }
    outer = _torch.saved_tensor_hooks()

    def pack(saved: Tensor) -> Callable[[], Tensor]:
        source, version = sources.get(_torch.memory_id(saved), (None, None))
        if source is not None and _torch.version(saved) == version:
            layout, device = _torch.layout_of(saved), saved.device
            return _unless_modified(source, lambda it: layout.over(_fetch(it.detach(), device)))
        if outer:
            packed = outer[0](saved)
            return lambda: outer[1](packed)
        return _unless_modified(saved.detach(), lambda it: it)

    return torch.autograd.graph.saved_tensors_hooks(pack, lambda unpack: unpack())


def _unless_modified(tensor: Tensor, restore: Callable[[Tensor], Tensor]) -> Callable[[], Tensor]:
    version = _torch.version(tensor)

    def unpack() -> Tensor:
        if _torch.version(tensor) != version:
            raise modified_in_place()
        return restore(tensor)

    return unpack


def modified_in_place() -> RuntimeError:
    """Under saved-tensor hooks autograd does not notice it."""
    return RuntimeError(
        "one of the variables needed for gradient computation has been modified by an inplace "
        "operation"
    )
