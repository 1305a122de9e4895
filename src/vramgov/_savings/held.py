"""What autograd saves for the backward pass, wherever it waits."""

import weakref
from collections.abc import Callable

import torch
from torch import Tensor, nn

from .. import _torch
from .._layout import Layout, layout_of
from .mover import Mover, Ready

LEAST_MOVED_BYTES = 64 << 10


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

    def let_go(self) -> None:
        """Others may still hold the storage on the device, and then it need not come back."""
        if self._stays:
            return
        if self._lower is None and self._device is not None:
            self._lower, self._sent = self._mover.send(_torch.bytes_of(self._device))
        self._arrive()
        self._device = None

    def stay(self, storage: torch.UntypedStorage) -> None:
        """It may be written to unseen, so a copy that was sent is of no use."""
        self._stays, self._device = True, storage

    def start_fetching(self) -> None:
        self._device = self._original() if self._device is None else self._device
        if self._device is None:
            assert self._lower is not None
            if self.on_fetch:
                self.on_fetch()
            copy, self._fetched = self._mover.fetch(self._lower, self._sent)
            self.keep(copy.untyped_storage())
            if self.on_arrival:
                self.on_arrival(copy.untyped_storage())

    def tensor(self, like: Layout) -> Tensor:
        self.start_fetching()
        self._arrive()
        assert self._device is not None
        with _torch.unobserved():
            return like.over(_torch.bytes_of(self._device))

    def _arrive(self) -> None:
        self._mover.wait(self._fetched)
        self._fetched = None

    def __del__(self) -> None:
        self._arrive()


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
