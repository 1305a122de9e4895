"""Activations that do not fit a profiled step, and are recomputed for its backward pass."""

import weakref
from collections.abc import Callable
from contextlib import ExitStack
from typing import NamedTuple

import torch
from torch import Tensor, nn

from .. import _torch
from .._state import SMALL_BYTES
from .._torch.layout import layout_of
from .copies import WeightCopies
from .profiling_store import ProfilingStore
from .recompute import RecomputableCall, as_it_is
from .saved import SavedParts, SavedTensor
from .storage import LEAST_MOVED_BYTES, ManagedStorage


class Packed(NamedTuple):
    """A tensor that a block has saved."""

    shape: torch.Size
    dtype: torch.dtype
    held: "weakref.ref[ManagedStorage] | None"  # unless it is small, a weight, or was saved before


def still_held(packed: list[Packed]) -> set[ManagedStorage]:
    return {held for saved in packed if saved.held and (held := saved.held())}


class DroppedActivations:
    """They return to the store, so the backward pass is measured as if they had been there.

    Plain PyTorch lets the program change what autograd has not saved, so the block's arguments and
    small parameters are copied.
    """

    def __init__(
        self,
        block: nn.Module,
        call: RecomputableCall,
        packed: list[Packed],
        hold: Callable[[Tensor], ManagedStorage | None],
        store: ProfilingStore,
        copies: WeightCopies,
    ) -> None:
        self._call, self._packed, self._store, self._copies = call, packed, store, copies
        self._autocasts = [
            (kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind))
            for kind in {"cpu", copies.mover.device.type}
        ]
        small = [weight for weight in block.parameters() if weight.nbytes < LEAST_MOVED_BYTES]
        call.operands.forget([*call.before.copy(small), *call.argument_tensors()])
        call.operands.add_checksums(block.parameters())
        self._arguments: dict[int, _Argument] = {}

        def keep(tensor: Tensor) -> _Argument:
            if id(tensor) not in self._arguments:
                self._arguments[id(tensor)] = _Argument(tensor, hold(tensor))
            return self._arguments[id(tensor)]

        self._inputs = [*map(keep, call.inputs)]
        self._others = as_it_is(call.arguments_before, Tensor, keep)
        call.inputs, call.arguments_before = [], []
        needed = {argument.held for argument in self._arguments.values()}
        for held in still_held(packed) - needed:
            held.drop(self._recompute)

    def _recompute(self) -> None:
        expected = iter(self._packed)

        def pack(tensor: Tensor) -> None:
            if tensor.is_nested or (type(tensor) is not Tensor and SavedParts.of(tensor, pack)):
                return
            saved = next(expected, None)
            if saved is None or (saved.shape, saved.dtype) != (tensor.shape, tensor.dtype):
                raise self._call.failure("it saved other tensors the second time")
            if saved.held and (held := saved.held()) and held.is_dropped:
                if tensor.untyped_storage().nbytes() != held.size_bytes:
                    raise self._call.failure("it saved other tensors the second time")
                held.refill(tensor.untyped_storage())
                self._store.put(held)

        self._call.require_unchanged_operands()
        with ExitStack() as stack:
            stack.enter_context(self._store.peak_meter.unseen())
            stack.enter_context(self._call.before.rewound())
            stack.enter_context(self._copies.unmeasured())
            stack.enter_context(torch.enable_grad())
            for kind, dtype, is_enabled in self._autocasts:
                stack.enter_context(torch.autocast(kind, dtype, is_enabled, cache_enabled=False))
            stack.enter_context(torch.autograd.graph.saved_tensors_hooks(pack, torch.as_tensor))
            self._run()
        if [*expected]:
            raise self._call.failure("it saved fewer tensors the second time")
        for held in still_held(self._packed):
            held.recompute = None

    def _run(self) -> None:
        tensors = {argument: argument.restore() for argument in self._arguments.values()}
        self._call.arguments_before = as_it_is(self._others, _Argument, tensors.__getitem__)
        try:
            self._call.run_again(*(tensors[argument] for argument in self._inputs))
        finally:
            self._call.arguments_before = []


class _Argument:
    def __init__(self, tensor: Tensor, held: ManagedStorage | None) -> None:
        self.held, self._requires_grad = held, tensor.requires_grad
        if held is not None:
            self._layout = layout_of(tensor)
            return
        with _torch.unobserved():
            is_small = tensor.numel() * tensor.itemsize <= SMALL_BYTES
            self._saved = SavedTensor(tensor.clone() if is_small else tensor, None)

    def restore(self) -> Tensor:
        tensor = self.held.peek(self._layout) if self.held else self._saved.unpack().detach()
        return tensor.requires_grad_(self._requires_grad)
