"""Follows what `torch.load` puts on the device, and `torch.save` takes off it.

Both move storages, beneath all torch functions.
"""

from typing import Any

import torch

from ... import _torch
from ..._torch.patches import Patch
from .contents import Doubt, StorageValues, on_the_host, remember

_MOST_BYTES = 1 << 16  # generators' states and counters, but few weights
_BEFORE_CUDA = 19  # torch's own deserializer has priority 20


def remember_restored_storages() -> None:
    torch.serialization.register_package(_BEFORE_CUDA, lambda storage: None, _restore)


def save_true_storages() -> None:
    to_host: Any = torch.UntypedStorage.cpu

    def to_host_with_values(storage: torch.UntypedStorage) -> Any:
        moved, contents = to_host(storage), getattr(storage, "vramgov", None)
        if isinstance(contents, StorageValues) and not contents.is_blank:
            with on_the_host():
                if len(data := contents.data()) == moved.nbytes():  # or it has been resized
                    _torch.bytes_of(moved).copy_(data)
        return moved

    Patch(torch.UntypedStorage, "cpu", lambda _: to_host_with_values).install()


def _restore(storage: Any, location: str) -> Any:
    kind, _, index = location.partition(":")
    if kind != "cuda" or int(index or 0) >= torch.cuda.device_count():
        return None
    if storage.nbytes() > _MOST_BYTES:
        return None
    if storage.device.type != "cpu" or _torch.is_filled_later(storage):
        return None
    moved = storage.to(device=torch.device(location))
    with on_the_host():
        values = _torch.bytes_of(storage).clone()
        remember(_torch.bytes_of(moved), lambda: values, Doubt.NONE)
    return moved
