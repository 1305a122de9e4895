"""Activations that do not fit a profiled step, and are recomputed for its backward pass."""

import weakref
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from .copies import WeightCopies
from .profiling_store import ProfilingStore
from .recompute import RecomputableCall
from .replay import Replay, Result
from .saved import SavedParts
from .storage import LEAST_MOVED_BYTES, ManagedStorage


class Packed(NamedTuple):
    """A tensor that a block has saved."""

    shape: torch.Size
    dtype: torch.dtype
    held: "weakref.ref[ManagedStorage] | None"  # unless it is small, a weight, or was saved before


def still_held(packed: list[Packed]) -> set[ManagedStorage]:
    return {held for saved in packed if saved.held and (held := saved.held())}


def storing_replay(
    block: nn.Module,
    call: RecomputableCall,
    hold: Callable[[Tensor], ManagedStorage | None],
    copies: WeightCopies,
) -> Replay:
    """Plain PyTorch lets the program change what autograd has not saved, so the block's arguments
    and small parameters are copied."""
    small = [weight for weight in block.parameters() if weight.nbytes < LEAST_MOVED_BYTES]
    call.operands.forget([*call.before.copy(small), *call.argument_tensors()])
    call.operands.add_checksums(block.parameters())
    return Replay(call, hold, copies)


def drop_input(held: ManagedStorage, result: Result, store: ProfilingStore) -> None:
    """It returns to the store too."""
    reference = weakref.ref(held)

    def recompute() -> None:
        if (held := reference()) is not None:
            with store.peak_meter.unseen():
                held.refill(result.remake())
                store.put_now(held)

    held.forget_values(result.remake, recompute)


class DroppedActivations:
    """They return to the store, so the backward pass is measured as if they had been there."""

    def __init__(self, replay: Replay, packed: list[Packed], store: ProfilingStore) -> None:
        self._replay, self._packed, self._store = replay, packed, store
        for held in still_held(packed) - replay.needed:
            held.drop(self._recompute)

    def _recompute(self) -> None:
        expected = iter(self._packed)
        with self._store.peak_meter.unseen():
            self._replay.run(partial(self._refill, expected))
        if [*expected]:
            raise self._replay.call.failure("it saved fewer tensors the second time")
        for held in still_held(self._packed):
            held.recompute = None

    def _refill(self, expected: Iterator[Packed], tensor: Tensor) -> None:
        pack = partial(self._refill, expected)
        if tensor.is_nested or (type(tensor) is not Tensor and SavedParts.of(tensor, pack)):
            return
        saved = next(expected, None)
        if saved is None or (saved.shape, saved.dtype) != (tensor.shape, tensor.dtype):
            raise self._replay.call.failure("it saved other tensors the second time")
        if saved.held and (held := saved.held()) and held.is_dropped:
            if tensor.untyped_storage().nbytes() != held.size_bytes:
                raise self._replay.call.failure("it saved other tensors the second time")
            held.refill(tensor.untyped_storage())
            self._store.put(held)
