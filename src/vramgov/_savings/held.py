"""What autograd saves for the backward pass, wherever it waits."""

import weakref
from collections.abc import Callable
from typing import Protocol

import torch
from torch import Tensor, nn

from .. import _torch
from .._torch.layout import Layout, layout_of
from .mover import Mover, Ready

LEAST_MOVED_BYTES = 64 << 10


class Parked(Protocol):
    """A survey's copy of a storage, on the device."""

    tensor: Tensor


class Held:
    """One storage, on the device, in the lower tier or in both."""

    def __init__(self, mover: Mover, size_bytes: int) -> None:
        self._mover = mover
        self.size_bytes = size_bytes
        self.version = 0
        self.base: Callable[[], Tensor | None] = lambda: None  # whose version that is
        self.position = -1  # in the order of fetching
        self.number = -1  # in a survey
        self.source: Tensor | None = None  # the parameter, if this is a copy of its weights
        self.whole: Callable[[], Tensor | None] = lambda: None  # the tensor that stands for it
        self.on_fetch: Callable[[], None] | None = None
        self.on_arrival: Callable[[torch.UntypedStorage], object] | None = None
        self.on_gradient: Callable[[], None] | None = None
        self.recompute: Callable[[], None] | None = None  # brings it back if it was dropped
        self._parked: Parked | None = None
        self._device: torch.UntypedStorage | None = None
        self._original: Callable[[], torch.UntypedStorage | None] = lambda: None
        self._lower: Tensor | None = None
        self._stays = False
        self._sent: Ready = None
        self._fetched: Ready = None

    @staticmethod
    def of(storage: torch.UntypedStorage) -> "Held | None":
        reference = getattr(storage, "vramgov_held", None)
        return reference and reference()

    @property
    def is_away(self) -> bool:
        return self._device is None and self._original() is None

    def keep(self, storage: torch.UntypedStorage) -> None:
        storage.vramgov_held = weakref.ref(self)  # type: ignore[attr-defined]
        self._device, self._original = storage, weakref.ref(storage)

    def copy_of(self, parameter: Tensor) -> None:
        self.source, self.version = parameter, _torch.version(parameter)
        self._lower = _torch.bytes_of(parameter.untyped_storage())

    @property
    def is_stale(self) -> bool:
        """The parameter has been written to, or given other memory, since this copy was planned."""
        assert self.source is not None and self._lower is not None
        has_moved = _torch.storage_id(self.source) != _torch.storage_id(self._lower)
        return has_moved or _torch.version(self.source) != self.version

    def follow_source(self) -> None:
        """The parameter has moved, with its values."""
        assert self.source is not None
        self._lower = _torch.bytes_of(self.source.untyped_storage())

    @property
    def needs_copy(self) -> bool:
        """Before it can leave the device."""
        return not (self._stays or self._device is None or self._has_copy)

    @property
    def is_parked(self) -> bool:
        return self._parked is not None

    @property
    def is_dropped(self) -> bool:
        return self._device is None and not self._has_copy

    @property
    def _has_copy(self) -> bool:
        return self._lower is not None or self._parked is not None

    def bytes_on_device(self) -> Tensor:
        assert self._device is not None
        return _torch.bytes_of(self._device)

    def send(self) -> bool:
        """False if the lower tier has no room for it."""
        source = self._parked.tensor if self._parked else self.bytes_on_device()
        lower = self._mover.try_lower_like(source, spare_bytes=self._mover.gradient_room_bytes)
        if lower is None:
            return False
        self._lower, self._sent, self._parked = lower, self._mover.send(source, lower), None
        return True

    def park(self, parked: Parked) -> None:
        self._parked = parked

    def let_go(self) -> None:
        """Others may still hold the storage on the device, and then it need not come back."""
        if not self._stays and (not self.needs_copy or self.send()):
            self._arrive()
            self._device = None

    def drop(self, recompute: Callable[[], None]) -> None:
        if not self._stays:
            self._release_lower()
            self._parked, self.recompute = None, recompute

    def refill(self, storage: torch.UntypedStorage) -> None:
        self._device = storage

    def stay(self, storage: torch.UntypedStorage) -> None:
        """It may be written to unseen, so a copy that was sent is of no use."""
        self._stays, self._device = True, storage

    def start_fetching(self) -> None:
        self._device = self._original() if self._device is None else self._device
        if self._device is None:
            if self.recompute and self.is_dropped:
                self.recompute()
            if self.on_fetch:
                self.on_fetch()
            copy, self._fetched = self._fetch()
            self.keep(copy.untyped_storage())
            if self.on_arrival:
                self.on_arrival(copy.untyped_storage())
        self._parked = None

    def peek(self, like: Layout) -> Tensor:
        """Its values, without keeping them on the device."""
        if self._has_copy:
            copy, ready = self._fetch()
            self._mover.wait(ready)
        else:
            copy = self.bytes_on_device()
        with _torch.unobserved():
            return like.over(copy)

    def _fetch(self) -> tuple[Tensor, Ready]:
        parked, self._parked = self._parked, None  # or making room might send it meanwhile
        try:
            source = parked.tensor if parked else self._lower
            assert source is not None
            return self._mover.fetch(source, self._sent)
        finally:
            self._parked = parked

    def tensor(self, like: Layout) -> Tensor:
        self.start_fetching()
        self._arrive()
        assert self._device is not None
        with _torch.unobserved():
            return like.over(_torch.bytes_of(self._device))

    def _arrive(self) -> None:
        self._mover.wait(self._fetched)
        self._fetched = None

    def _release_lower(self) -> None:
        """Its next user is ordered only after the computing stream."""
        self._arrive()
        self._mover.wait(self._sent)
        self._lower = self._sent = None

    def __del__(self) -> None:
        self._release_lower()


class Saved:
    """One saved tensor. Under hooks autograd does not notice a write in place, so this does."""

    __slots__ = ("__weakref__", "_layout", "_source", "_tensor", "_version", "held")

    def __init__(self, tensor: Tensor, held: Held | None) -> None:
        self.held = held
        self._version = _torch.version(tensor)
        with _torch.unobserved():
            # What is assigned to a parameter's `.data` later is what autograd would see.
            self._source = held.source if held and held.whole() is tensor else None
            self._tensor = tensor if isinstance(tensor, nn.Parameter) else tensor.detach()
            if held is not None:
                self._layout = layout_of(tensor)
                _torch.set_data(self._tensor, tensor.new_empty(0))  # it still shares the version

    def unpack(self) -> Tensor:
        held = self.held
        if _torch.version(self._tensor) != self._version or (
            held and held.source is not None and _torch.version(held.source) != held.version
        ):
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an "
                "inplace operation"
            )
        if held and self._source is not None and held.is_stale:
            return self._source.detach().to(self._tensor.device)
        return self._tensor if held is None else held.tensor(self._layout)


def is_plain(tensor: Tensor) -> bool:
    return type(tensor) is Tensor and _torch.has_storage(tensor)


def can_move(tensor: Tensor, device: torch.device) -> bool:
    return (
        type(tensor) is Tensor
        and tensor.device == device
        and tensor.layout is torch.strided
        and not (tensor.is_nested or tensor.is_conj() or tensor.is_neg() or tensor.is_quantized)
        and not isinstance(_torch.base(tensor), nn.Parameter)
        and tensor.untyped_storage().nbytes() >= LEAST_MOVED_BYTES
    )
