"""A cap on what this process takes of a device, and of the tier beneath it."""

import os

import torch

from . import _core, _memory, _torch
from ._core import InvalidInput
from .policy import Size, read_allowance


class Limit:
    """In force until `lift`, or the end of its `with`. Dropping it changes nothing."""

    def __init__(self, tickets: dict[_memory.Memory, int]) -> None:
        self._tickets = tickets

    @property
    def spilled_bytes(self) -> int:
        """What is in the lower tier now."""
        return sum(memory.usage().spilled_bytes for memory in self._tickets)

    def lift(self) -> None:
        """Puts the limit before it back in force. Lifting twice is harmless."""
        for memory, ticket in self._tickets.items():
            memory.native.lift(ticket)
            _shed_cache(memory)

    def __enter__(self) -> "Limit":
        return self

    def __exit__(self, *_: object) -> None:
        self.lift()


def limit(
    budget: Size | None = None,
    spill: Size | None = None,
    *,
    device: torch.device | str | int | None = None,
    spill_dir: str | os.PathLike[str] | None = None,
) -> Limit:
    """Lets tensors fill `device` up to `budget`, then the lower tier up to `spill`.

    Past both, torch raises its own out-of-memory error. The lower tier of a card is host memory,
    and that of the CPU is a file in `spill_dir`. The default device is each card, or the CPU where
    there is none. See docs/limits.md.
    """
    if budget is None and spill is None:
        raise InvalidInput('limit() needs a budget such as "8GiB", a spill, or both.')
    memories = _memory.attach_chosen(device, every_card=True)
    allowance = read_allowance(
        budget, spill, spill_dir, lambda: min(memory.native.total_bytes for memory in memories)
    )
    first = memories[0].native
    for memory in memories:
        native = memory.native
        in_use = isinstance(native, _core.CudaMemory) and (native.has_context or len(memories) == 1)
        if native is first or in_use:
            native.check_limit(allowance)
        if isinstance(native, _core.CudaMemory) and in_use:
            native.check_in_use(allowance, spill is not None and _torch.uses_expandable_segments())
    made = Limit({memory: memory.native.limit(allowance) for memory in memories})
    for memory in memories:
        _shed_cache(memory)
    return made


def _shed_cache(memory: _memory.Memory) -> None:
    if isinstance(memory.native, _core.CudaMemory) and memory.native.is_over_allowance():
        memory.release_cache()
