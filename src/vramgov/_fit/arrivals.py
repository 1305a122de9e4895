"""Keeps one device from filling up while models are made, loaded, copied or moved there."""

import weakref
from functools import cached_property

import torch
from torch import nn

from .. import _arguments, _core, _memory
from .._core import Home
from .._engine.shared_budget import SharedBudget
from .._engine.spill import SpillScope
from .._memory.limit import Limit
from .._savings.host_budget import HostBudget
from .._savings.mover import Mover
from .._savings.weights import Weights
from ..policy import Size, read_budget

_BYTES_PER_READING = 256 << 20


class Arrivals:
    """Whatever else the program puts on the device spills if it does not fit."""

    def __init__(self, device: torch.device, budget: Size | None, host: _core.HostBudget) -> None:
        self.device, self.memory = device, _memory.attach(device, may_fall_back=False)
        native = self.memory.native
        size = read_budget(budget, lambda: native.total_bytes) or _core.UNLIMITED
        size = min(size, native.budget_bytes) if isinstance(size, int) else size
        #: Bytes, "min", or None to follow what is free.
        self.budget = None if size == _core.UNLIMITED else size
        self._size_bytes = size if isinstance(size, int) else _core.UNLIMITED
        self._host_budget = HostBudget(device, host)
        self._gauge = _core.RoomGauge(_arguments.read_policy(None))
        self._limit = Limit(self.memory, None, stands=True)
        self._spill = SpillScope(self._limit, self.memory, device)
        self._waiting: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
        self._offloaded: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
        self._room_bytes = self._read_at_bytes = 0
        self.read_room()

    def read_room(self) -> None:
        """It also fits the spill to what the host budget has left."""
        room = self._limit.read_room(self._gauge, self._size_bytes, new_step=True)
        self._room_bytes, self._read_at_bytes = room.on_device_bytes, self._allocated_bytes()
        self._limit.rest(cap_bytes := self._gauge.cap(self._size_bytes))
        self._spill.open(cap_bytes, _core.UNLIMITED)

    def note(self, module: nn.Module) -> None:
        """Its own parameters have come, or are coming. Those of earlier modules may leave."""
        if abs(self._allocated_bytes() - self._read_at_bytes) > _BYTES_PER_READING:
            self.read_room()
        if _core.arrival_lack_bytes(self._allocated_bytes(), self._room_bytes):
            self._make_room(module)
        self._waiting[id(module)] = module

    def forget(self, model: nn.Module) -> None:
        """Its savings see to it from now on."""
        for module in model.modules():
            self._waiting.pop(id(module), None)
            self._offloaded.pop(id(module), None)

    def close(self, restores: bool = True) -> None:
        for module in [*self._offloaded.values()] if restores else ():
            self._weights_of(module).bring_the_rest()
        self._spill.close()
        self._limit.close()
        self._host_budget.close()

    def _make_room(self, newest: nn.Module) -> None:
        before_bytes = self._allocated_bytes()
        target_bytes = before_bytes - _core.arrival_lack_bytes(before_bytes, self._room_bytes)
        SharedBudget.of(self.memory).evict(None, before_bytes - target_bytes)
        for key, module in [*self._waiting.items()]:
            if self._allocated_bytes() <= target_bytes:
                break
            if module is not newest and self._has_arrived(module):
                with torch.inference_mode(False), torch.no_grad():
                    weights = self._weights_of(module)
                    weights.settle(
                        [Home.streamed if it.index else it.home for it in weights.groups]
                    )
                self._offloaded[key] = self._waiting.pop(key)
        if self._allocated_bytes() < before_bytes:
            if self.memory.usage().spilled_bytes:
                self.memory.release_cache()
            self.read_room()

    def _has_arrived(self, module: nn.Module) -> bool:
        weights = module.parameters()
        return all(not nn.parameter.is_lazy(it) and it.device == self.device for it in weights)

    @cached_property
    def _mover(self) -> Mover:
        return Mover(self.device)

    def _weights_of(self, module: nn.Module) -> Weights:
        return Weights(module, [module], self._mover, [], lambda _: True, [])

    def _allocated_bytes(self) -> int:
        return self.memory.usage().allocated_bytes
