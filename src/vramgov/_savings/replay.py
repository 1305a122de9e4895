"""Runs a block call again from its stored arguments, outside autograd's own graph."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .. import _torch
from .._batch.tree import tensors_in
from .._state import SMALL_BYTES
from .._torch.layout import layout_of
from .copies import WeightCopies
from .operands import DataLog, Operands
from .recompute import RecomputableCall, as_it_is
from .saved import SavedTensor
from .storage import ManagedStorage, can_move


class Replay:
    """It takes the call's arguments, and `hold` says where each waits."""

    def __init__(
        self,
        call: RecomputableCall,
        hold: Callable[[Tensor], ManagedStorage | None],
        copies: WeightCopies,
    ) -> None:
        self.call, self._copies = call, copies
        self._autocast = _torch.Autocast(copies.mover.device)
        self._arguments: dict[int, _Argument] = {}

        def keep(tensor: Tensor) -> _Argument:
            if id(tensor) not in self._arguments:
                self._arguments[id(tensor)] = _Argument(tensor, hold(tensor))
            return self._arguments[id(tensor)]

        self._inputs = [*map(keep, call.inputs)]
        self._others = as_it_is(call.arguments_before, Tensor, keep)
        call.inputs, call.arguments_before = [], []

    @property
    def needed(self) -> set[ManagedStorage | None]:
        return {argument.held for argument in self._arguments.values()}

    def run(self, pack: Callable[[Tensor], None]) -> Any:
        """`pack` gets what it saves."""
        call = self.call
        call.require_unchanged_operands()
        tensors = {argument: argument.restore() for argument in self._arguments.values()}
        call.arguments_before = as_it_is(self._others, _Argument, tensors.__getitem__)
        try:
            with (
                call.before.rewound(),
                self._copies.unmeasured(),
                torch.enable_grad(),
                self._autocast.applied(),
                torch.autograd.graph.saved_tensors_hooks(pack, torch.as_tensor),
            ):
                return call.run_again(*(tensors[argument] for argument in self._inputs))
        finally:
            call.arguments_before = []


class EarlierCall:
    """A block call that may be run again, and whose results the next one may take as they are."""

    def __init__(self, outputs: Any, replay: Replay | None, data_log: DataLog) -> None:
        self.replay = replay
        self._outputs = [
            (weakref.ref(tensor), Operands(data_log, [tensor]))
            for tensor in tensors_in(outputs, into_objects=True)
        ]

    def result_among(self, inputs: list[Tensor], device: torch.device) -> "Result | None":
        """The largest."""
        found = [
            Result(self.replay, place, tensor, operands)
            for place, (reference, operands) in enumerate(self._outputs)
            for tensor in inputs
            if reference() is tensor and can_move(tensor, device) and not operands.written()
        ]
        return max(found, key=lambda result: result.size_bytes, default=None)


class Result:
    """A tensor that need not be stored, since an earlier call can make it again."""

    def __init__(
        self, replay: Replay | None, place: int, tensor: Tensor, operands: Operands
    ) -> None:
        self._replay, self._place, self._operands = replay, place, operands
        self._layout = layout_of(tensor)
        self.size_bytes = tensor.untyped_storage().nbytes()
        self._storage = weakref.ref(tensor.untyped_storage())

    @property
    def can_be_remade(self) -> bool:
        return self._replay is not None and not self._operands.written()

    def held(self) -> ManagedStorage | None:
        storage = self._storage()
        return None if storage is None else ManagedStorage.of(storage)

    def drop_or_offload(self, held: ManagedStorage) -> None:
        """Once nothing can write to it any more."""
        if self.can_be_remade:
            held.forget_values(self.remake, None)
        else:
            held.let_go()

    def remake(self) -> torch.UntypedStorage:
        assert self._replay is not None
        outputs = tensors_in(self._replay.run(lambda _: None), into_objects=True)
        for tensor in outputs[self._place : self._place + 1]:
            storage = tensor.untyped_storage()
            if (layout_of(tensor), storage.nbytes()) == (self._layout, self.size_bytes):
                return storage
        raise self._replay.call.failure("it returned other tensors the second time")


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
