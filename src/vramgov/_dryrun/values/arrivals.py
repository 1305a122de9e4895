"""Puts true values into the host's side of a copy, which may not have arrived yet."""

import ctypes
import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ... import _torch

_POISON = b"\xff"
_POISONED_BYTES = 4096  # at least, of a copy that is as long


class _Arrival(NamedTuple):
    address: int
    size_bytes: int
    payload: Tensor | None

    def is_pending(self) -> bool:
        start = ctypes.string_at(self.address, min(self.size_bytes, _POISONED_BYTES))
        return not start.strip(_POISON)


def deliver(target: Tensor, values: Tensor | None) -> None:
    """Corrects the copy that was just made to `target`, if its `values` are known."""
    if torch.empty_like(target, device="meta").stride() != target.stride():
        # The target is not contiguous, so torch has copied through a temporary and waited.
        if values is not None:
            target.data.copy_(values)
        return
    payload = None
    if values is not None:
        payload = torch.empty_like(target, requires_grad=False).copy_(values)
        _deliver()(target.data_ptr(), payload.data_ptr(), target.nbytes)
    if (arrival := _Arrival(target.data_ptr(), target.nbytes, payload)).is_pending():
        others = [other for other in _pending(target) if other.address != arrival.address]
        vars(target.untyped_storage())["vramgov_arrivals"] = [arrival, *others]


def in_stream_order(source: Tensor) -> Tensor | None:
    """What a copy to the device would read from `source` now, if that is known."""
    for arrival in _pending(source):
        start_bytes = source.data_ptr() - arrival.address
        if -source.nbytes < start_bytes < arrival.size_bytes:
            if (
                arrival.payload is None
                or not 0 <= start_bytes <= arrival.size_bytes - source.nbytes
            ):
                return None
            layout = _torch.layout_of(source)._replace(offset=start_bytes // source.itemsize)
            return layout.over(arrival.payload)
    return source


def _pending(on_host: Tensor) -> list[_Arrival]:
    if not _torch.has_storage(on_host):
        return []
    storage = on_host.untyped_storage()
    arrivals: list[_Arrival] = getattr(storage, "vramgov_arrivals", [])
    if arrivals:
        start, end = storage.data_ptr(), storage.data_ptr() + storage.nbytes()
        arrivals[:] = [
            arrival
            for arrival in arrivals
            if start <= arrival.address <= end - arrival.size_bytes and arrival.is_pending()
        ]
    return arrivals


@functools.cache
def _deliver() -> Any:
    function = ctypes.CDLL(None).vramgov_dryrun_deliver
    function.argtypes = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)
    return function
