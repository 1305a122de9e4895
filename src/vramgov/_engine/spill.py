"""Moves what a step has left in the lower tier back to the device."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from .. import _core, _torch
from .._batch.tree import Tree
from .._memory import storages_of
from .._memory.oom import is_out_of_memory
from .gradients import Gradients
from .job import Rig
from .step import Outcome


def lasting_tensors(
    model: nn.Module, gradients: Gradients, optimizer: Optimizer | None
) -> Iterator[Tensor]:
    """Weights, buffers and the optimizer's state."""
    entries = optimizer.state.values() if optimizer else ()
    state = (one for entry in entries if isinstance(entry, dict) for one in entry.values())
    everything = chain(gradients.parameters, model.buffers(), state)
    return (_torch.local(one) for one in everything if isinstance(one, Tensor))


class Spill:
    def __init__(self, rig: Rig, optimizer: Optimizer | None) -> None:
        self._rig = rig
        self._optimizer = optimizer
        self._homing = _core.Homing()

    def after_step(self, outcomes: Sequence[Outcome], room: _core.Room) -> int:
        """Returns the most that the step had in the lower tier."""
        rig = self._rig
        usage = rig.memory.usage()
        spilled_bytes = max(usage.peak_spilled_bytes, *(one.spilled_bytes for one in outcomes))
        if self._homing.is_due(spilled_bytes, room.on_device_bytes) and usage.spilled_bytes:
            results = Tree([(one.output, one.finished) for one in outcomes], "output").leaves
            lasting = lasting_tensors(rig.model, rig.gradients, self._optimizer)
            self._move_back(chain(lasting, results, rig.gradients.present()))
        return spilled_bytes

    def _move_back(self, candidates: Iterable[object]) -> None:
        memory, device = self._rig.memory, self._rig.device
        if self._rig.on_card:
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
        if self._rig.on_card:
            memory.release_cache()

    def _is_spilled(self, storage: torch.UntypedStorage) -> bool:
        size_bytes = storage.nbytes()
        heap = self._rig.memory.native.heap
        return size_bytes > 0 and heap.is_spilled(storage.data_ptr(), size_bytes)

    def _move(self, storage: torch.UntypedStorage, plugs: list[torch.UntypedStorage]) -> None:
        """Resizing copies to the block that torch would hand out next, and every view follows.

        Free blocks of the lower tier in torch's cache are plugged first.
        """
        memory = self._rig.memory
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
