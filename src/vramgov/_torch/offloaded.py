"""Tells offloaded tensors from others. Such a tensor is a CPU tensor whose class has been replaced
with one that reports the GPU; `_memory/offloaded.py` has what that class does."""

import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from itertools import chain
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.utils._foreach_utils import _foreach_supported_types


class Offloaded:
    """Goes before the tensor's own class."""

    __slots__ = ()
    plain_type: ClassVar[type[Tensor]]
    reported_device: ClassVar[torch.device]
    behaviour: ClassVar[Any]


@functools.cache
def offloaded_type(
    behaviour: type[Offloaded], plain_type: type[Tensor], device: torch.device
) -> type[Tensor]:
    """With the name of the plain one, by which libraries know each other's parameters."""
    fields = {"plain_type": plain_type, "reported_device": device, "behaviour": behaviour}
    metaclass: Any = type(plain_type)
    kind: Any = metaclass(
        plain_type.__name__, (behaviour, plain_type), fields | {"__module__": plain_type.__module__}
    )
    if plain_type is Tensor:
        _foreach_supported_types.append(kind)
    return kind  # type: ignore[no-any-return]


def offloaded_types_of(*plain_types: type) -> list[type]:
    kinds: Iterator[type] = chain.from_iterable(map(type.__subclasses__, plain_types))
    return [kind for kind in kinds if issubclass(kind, Offloaded)]


def is_offloaded(value: Any) -> bool:
    return isinstance(value, Offloaded)


def type_of(value: Any) -> type:
    """As it would be on the device."""
    return value.plain_type if isinstance(value, Offloaded) else type(value)


def true_device(tensor: Tensor) -> torch.device:
    return torch.device("cpu") if isinstance(tensor, Offloaded) else tensor.device


def is_in_host_memory(tensor: Tensor) -> bool:
    return isinstance(tensor, Offloaded) or tensor.is_cpu


def report_like(tensor: Tensor, other: Any) -> None:
    """Makes it offloaded if `other` is, and plain if not."""
    kind: Any = type_of(tensor)
    if isinstance(other, Offloaded):
        kind = offloaded_type(other.behaviour, kind, other.reported_device)
    if kind is not type(tensor):
        tensor.__class__ = kind


def with_subclasses() -> AbstractContextManager[Any]:
    """Undoes `without_subclasses`."""
    return torch._C._EnableTorchFunction()


def names_a_view(name: str) -> bool:
    """Whether the operator of that name may return an alias, or changes only the shape."""
    packet = getattr(torch.ops.aten, name, None)
    overloads = (getattr(packet, overload) for overload in packet.overloads()) if packet else ()
    return any(op.is_view or torch.Tag.inplace_view in op.tags for op in overloads)


def writes_without_version(function: Callable[..., Any]) -> bool:
    """Whether it may write to any of its tensors and leave their versions as they are."""
    if isinstance(function, torch._ops.OpOverload):
        return bool(function._schema.is_mutable)
    if isinstance(function, torch._ops.OpOverloadPacket):
        return any(writes_without_version(getattr(function, it)) for it in function.overloads())
    is_collective = str(getattr(function, "__module__", "")).startswith("torch.distributed")
    return is_collective or getattr(function, "__name__", "").startswith("_fused_")
