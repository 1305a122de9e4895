"""Warns of modules that the loss function uses and training changes, but no checkpoint holds."""

import logging
import weakref
from collections.abc import Iterable
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from .. import _torch
from .._core import RecordKind
from .._state import StateTracker
from .attributes import checksum_of

log = logging.getLogger("vramgov")
# A write through `.data` leaves the version alone, so a few tensors are read.
_MOST_READ_TENSORS = 8
_MOST_READ_BYTES = 1 << 20

#: The models and registered modules of all governors that save, by id.
saved_models: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()


def _saved_modules() -> set[int]:
    return {id(module) for model in [*saved_models.values()] for module in model.modules()}


class UnregisteredModules:
    def __init__(self, function: Any, device: torch.device, optimized: Iterable[Tensor]) -> None:
        self._optimized = {*map(id, optimized)}
        with _torch.unobserved():
            walk = StateTracker(device).walk([function])
        saved = _saved_modules()
        reached = [
            owner
            for kind, _, owner, _, _ in map(walk.describe, range(walk.size()))
            if kind is RecordKind.attributes
            and isinstance(owner, nn.Module)
            and id(owner) not in saved
        ]
        inner = {id(child) for module in reached for child in module.children()}
        self._digests = [
            (weakref.ref(module), self._digest_of(module, saved))
            for module in reached
            if id(module) not in inner
        ]

    def _digest_of(self, model: nn.Module, saved: set[int]) -> list[int]:
        tensors = [
            tensor
            for module in model.modules()
            if id(module) not in saved
            for tensor in chain(module.parameters(recurse=False), module.buffers(recurse=False))
            if id(tensor) not in self._optimized and _torch.is_plain(tensor)
        ]
        versions = [_torch.version(tensor) for tensor in tensors if not tensor.is_inference()]
        small = [tensor for tensor in tensors if tensor.nbytes <= _MOST_READ_BYTES]
        return [*versions, *map(checksum_of, small[:_MOST_READ_TENSORS])]

    def warn_of_changes(self) -> None:
        saved = _saved_modules() if self._digests else set()
        for entry in [*self._digests]:
            module = entry[0]()
            if module is None or id(module) in saved:
                self._digests.remove(entry)
            elif self._digest_of(module, saved) != entry[1]:
                self._digests.remove(entry)
                log.warning(
                    "The loss function uses a %s that training changes, and no checkpoint holds "
                    "it. Add it with register(), or a resumed run starts it over.",
                    type(module).__name__,
                )
