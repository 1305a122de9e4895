"""What a device tensor would hold. It is worked out on the CPU, and only once somebody reads it."""

from __future__ import annotations

import enum
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, Protocol, TypeGuard

import torch
from torch import Tensor

from ... import _torch

MOST_ELEMENTS = 1 << 24
_DEEPEST = 60
_evaluating = threading.RLock()
_followed: weakref.WeakValueDictionary[int, torch.UntypedStorage] = weakref.WeakValueDictionary()

# Returns placeholder values for an unknown float tensor of a shape and type.
StandIn = Callable[[tuple[int, ...], torch.dtype], Tensor]


class Doubt(enum.IntEnum):
    """Why a value may differ from the real one."""

    NONE = 0
    RANKED = 1  # it comes from sorting results of the model, as a router's choice does
    COMPARED = 2  # it comes from comparing such results with a threshold
    UNKNOWN = 3


class Dropped:
    """Marks a float tensor whose values could be known, but which is too large to keep."""


DROPPED = Dropped()


class ValueSource(Protocol):
    """What a value is worked out from."""

    @property
    def doubt(self) -> Doubt: ...
    @property
    def depth(self) -> int: ...


class StorageValues:
    """The bytes of a tensor's storage at one time. A write in place makes new StorageValues."""

    __slots__ = ("_data", "_fill", "_origin", "_size_bytes", "depth", "doubt", "is_blank")

    def __init__(
        self,
        tensor: Tensor,
        fill: Callable[[Tensor], object],
        doubt: Doubt,
        origin: ValueSource | None,
    ) -> None:
        self._size_bytes = tensor.untyped_storage().nbytes()
        self._fill: Callable[[Tensor], object] | None = fill
        self._origin = origin
        self._data: Tensor | None = None
        self.is_blank = False  # as `torch.empty` left it
        self.doubt: Doubt = max(doubt, origin.doubt) if origin else doubt
        self.depth: int = origin.depth if origin else 0
        if self.depth > _DEEPEST:  # otherwise a long chain of sums would overflow the stack
            self.data()

    def data(self) -> Tensor:
        if self._data is None:
            with on_the_host():
                self._evaluate()
        assert self._data is not None
        return self._data

    def _evaluate(self) -> None:
        if self._fill is None:  # another thread was first
            return
        data = torch.zeros(self._size_bytes, dtype=torch.uint8)
        try:
            self._fill(data)
        except Exception:  # the operator has no CPU kernel, or refuses a stand-in
            self.doubt = Doubt.UNKNOWN
        if self._origin:  # which may have just failed like that
            self.doubt = max(self.doubt, self._origin.doubt)
        self._data, self._fill, self._origin, self.depth = data, None, None, 0


class Operand(NamedTuple):
    """A device tensor as it was when an operator read it. It keeps no device memory alive."""

    contents: StorageValues | Dropped | bool | None  # a bool is the value of every element
    layout: _torch.Layout
    stand_in: StandIn

    @property
    def doubt(self) -> Doubt:
        if isinstance(self.contents, StorageValues):
            return self.contents.doubt
        if self.contents is None:
            return Doubt.RANKED if is_real(self.layout.dtype) else Doubt.UNKNOWN
        return Doubt.UNKNOWN if self.contents is DROPPED else Doubt.NONE

    def value(self) -> Tensor:
        if isinstance(self.contents, StorageValues):
            return self.layout.over(self.contents.data())
        shape, dtype = self.layout.shape, self.layout.dtype
        if is_real(dtype):
            return self.stand_in(shape, dtype)
        return torch.full((), bool(self.contents), dtype=dtype).expand(shape)


@contextmanager
def on_the_host() -> Iterator[None]:
    """A context for computing values on the CPU, hidden from the job's own torch modes."""
    with _evaluating, _torch.without_function_modes(), _torch.unobserved():
        yield


def is_real(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex


def contents_of(tensor: Tensor) -> StorageValues | Dropped | bool | None:
    if tensor.requires_grad or (type(tensor) is torch.nn.Parameter and is_real(tensor.dtype)):
        return None
    return getattr(_followed.get(_torch.storage_address(tensor)), "vramgov", None)


def is_known(contents: StorageValues | Dropped | bool | None) -> bool:
    return (
        not contents.is_blank if isinstance(contents, StorageValues) else isinstance(contents, bool)
    )


def forget(value: Any) -> None:
    for tensor in value if isinstance(value, tuple | list) else [value]:
        if is_on_device(tensor) and _torch.storage_address(tensor) in _followed:
            set_contents(tensor, None)


def set_contents(tensor: Tensor, contents: StorageValues | Dropped | bool | None) -> None:
    set_storage_contents(tensor.untyped_storage(), contents)


def set_storage_contents(
    storage: torch.UntypedStorage, contents: StorageValues | Dropped | bool | None
) -> None:
    """Attaches the values to the storage, so that views share them and they are freed with it."""
    storage.vramgov = contents  # type: ignore[attr-defined]
    _followed[_torch.storage_address(storage)] = storage


def remember(
    tensor: Tensor, value: Callable[[], Tensor], doubt: Doubt, origin: ValueSource | None = None
) -> None:
    layout = _torch.layout_of(tensor)
    set_contents(
        tensor, StorageValues(tensor, lambda data: layout.over(data).copy_(value()), doubt, origin)
    )


def is_on_device(value: Any) -> TypeGuard[Tensor]:
    kind = type(value)
    return (
        (kind is Tensor or kind is torch.nn.Parameter)
        and value.is_cuda
        and value.layout is torch.strided
        and not value.is_nested
        and torch.func.debug_unwrap(value, recurse=False) is value  # under vmap it has no storage
    )
