"""Lets a step spill, and moves what it has left in the lower tier back to the device."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from itertools import chain

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from .. import _core, _torch
from .._memory import Memory, storages_of
from .._memory.limit import Limit
from .._memory.oom import is_out_of_memory
from .gradients import Gradients


def lasting_tensors(
    model: nn.Module, gradients: Gradients, optimizer: Optimizer | None
) -> Iterator[Tensor]:
    """Weights, buffers and the optimizer's state."""
    entries = optimizer.state.values() if optimizer else ()
    state = (value for entry in entries if isinstance(entry, dict) for value in entry.values())
    everything = chain(gradients.parameters, model.buffers(), state)
    tensors = (value for value in everything if isinstance(value, Tensor))
    return (_torch.local(tensor) for tensor in tensors if not nn.parameter.is_lazy(tensor))


class SpillScope:
    """While it is open, what does not fit the device spills. It follows the user's own loop, so it
    is opened and closed in different calls."""

    def __init__(self, limit: Limit, memory: Memory, device: torch.device) -> None:
        self._limit, self._memory, self._on_gpu = limit, memory, device.type == "cuda"
        self._scope = ExitStack()
        self._earlier_peak_bytes: int | None = None  # while it is open
        self._peak_bytes = 0

    def open(self, cap_bytes: int, most_bytes: int) -> None:
        """Without a limit, only a GPU can be full."""
        self.close()
        limit, budget_bytes = self._limit, self._memory.native.budget_bytes
        if self._on_gpu or min(cap_bytes, limit.outer_bytes, budget_bytes) < _core.UNLIMITED:
            self._earlier_peak_bytes = self._memory.usage().peak_spilled_bytes
            self._scope.enter_context(limit.scope(cap_bytes))
            limit.allow_spill(min(limit.spill_room_bytes(), most_bytes))

    def close(self) -> None:
        self._note_peak()
        self._earlier_peak_bytes = None
        self._scope.close()

    def take_peak_bytes(self) -> int:
        """The most that has spilled within it since the last call."""
        self._note_peak()
        peak_bytes, self._peak_bytes = self._peak_bytes, 0
        if peak_bytes:
            self._memory.release_cache()
            self._memory.restart_peak()
            if self._earlier_peak_bytes is not None:
                self._earlier_peak_bytes = self._memory.usage().peak_spilled_bytes
        return peak_bytes

    def _note_peak(self) -> None:
        if self._earlier_peak_bytes is not None:
            peak_bytes = self._memory.usage().peak_spilled_bytes
            if peak_bytes > self._earlier_peak_bytes:
                self._peak_bytes = max(self._peak_bytes, peak_bytes)


class SpillMover:
    def __init__(self, memory: Memory, device: torch.device) -> None:
        self._memory, self._device = memory, device

    def move_back(self, candidates: Iterable[object]) -> None:
        memory, device = self._memory, self._device
        if device.type == "cuda":
            memory.release_cache()
        plugs: list[torch.UntypedStorage] = []
        try:
            for tensor in candidates:
                storages = storages_of(tensor, device.type) if isinstance(tensor, Tensor) else ()
                for storage, _ in storages:
                    if self._is_spilled(storage) and storage.resizable():
                        self._move(storage, plugs)
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error, refused=False):
                raise
        plugs.clear()
        if device.type == "cuda":
            memory.release_cache()

    def _is_spilled(self, storage: torch.UntypedStorage) -> bool:
        size_bytes = storage.nbytes()
        heap = self._memory.native.heap
        return size_bytes > 0 and heap.is_spilled(storage.data_ptr(), size_bytes)

    def _move(self, storage: torch.UntypedStorage, plugs: list[torch.UntypedStorage]) -> None:
        """Resizing copies to the block that torch would hand out next, and every view follows.

        Free blocks of the lower tier in torch's cache are plugged first.
        """
        memory = self._memory
        while True:
            before_bytes = memory.usage().spilled_bytes
            trial = torch.UntypedStorage(storage.nbytes(), device=storage.device)
            if not self._is_spilled(trial):
                del trial
                storage.resize_(storage.nbytes())
                return
            if memory.usage().spilled_bytes > before_bytes:
                return  # the device has no room for it
            plugs.append(trial)
