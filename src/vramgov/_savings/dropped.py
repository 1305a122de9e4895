"""Activations that a survey has no room for, and recomputes when the backward pass needs them."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

import torch
from torch import Tensor, nn

from .. import _torch, dryrun
from .._core import Error
from .._state.forward_state import ALWAYS_COPIED_BYTES
from .._torch.layout import layout_of
from .copies import Copies
from .held import LEAST_MOVED_BYTES, Held, Saved
from .recompute import Call, as_it_is
from .stash import Stash

_SAMPLED_ELEMENTS = 256


class Packed(NamedTuple):
    """A tensor that a block has saved."""

    shape: torch.Size
    dtype: torch.dtype
    held: "weakref.ref[Held] | None"  # unless it is small, a weight, or was saved before


def still_held(packed: list[Packed]) -> set[Held]:
    return {held for saved in packed if saved.held and (held := saved.held())}


class DroppedActivations:
    """They return to the stash, so the backward pass is measured as if they had been there.

    Plain PyTorch lets the program change what autograd has not saved, so the block's arguments and
    small parameters are copied.
    """

    def __init__(
        self,
        block: nn.Module,
        call: Call,
        packed: list[Packed],
        hold: Callable[[Tensor], Held | None],
        stash: Stash,
        copies: Copies,
    ) -> None:
        self._call, self._packed, self._stash, self._copies = call, packed, stash, copies
        self._name = type(block).__name__
        self._autocasts = [
            (kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind))
            for kind in {"cpu", copies.mover.device.type}
        ]
        self._parameters = [*map(_ParameterState, block.parameters())]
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
            if tensor.is_nested:
                return
            saved = next(expected, None)
            if saved is None or (saved.shape, saved.dtype) != (tensor.shape, tensor.dtype):
                raise self._failure("it saved other tensors the second time")
            if saved.held and (held := saved.held()) and held.is_dropped:
                if tensor.untyped_storage().nbytes() != held.size_bytes:
                    raise self._failure("it saved other tensors the second time")
                held.refill(tensor.untyped_storage())
                self._stash.put(held)

        if any(state.has_changed() for state in self._parameters):
            raise self._failure("its weights have changed since the forward pass")
        with ExitStack() as stack:
            stack.enter_context(self._stash.peak_meter.unseen())
            for state in self._parameters:
                stack.enter_context(state.as_before())
            stack.enter_context(self._copies.unmeasured())
            stack.enter_context(torch.enable_grad())
            for kind, dtype, is_enabled in self._autocasts:
                stack.enter_context(torch.autocast(kind, dtype, is_enabled, cache_enabled=False))
            stack.enter_context(self._call.as_before())
            stack.enter_context(torch.autograd.graph.saved_tensors_hooks(pack, torch.as_tensor))
            self._run()
        if [*expected]:
            raise self._failure("it saved fewer tensors the second time")
        for held in still_held(self._packed):
            held.recompute = None

    def _run(self) -> None:
        tensors = {argument: argument.restore() for argument in self._arguments.values()}
        self._call.arguments_before = as_it_is(self._others, _Argument, tensors.__getitem__)
        try:
            self._call.run_again(*(tensors[argument] for argument in self._inputs))
        finally:
            self._call.arguments_before = []

    def _failure(self, cause: str) -> Error:
        return Error(f"A {self._name} had to be recomputed for lack of memory, but {cause}.")


class _Argument:
    def __init__(self, tensor: Tensor, held: Held | None) -> None:
        self.held, self._requires_grad = held, tensor.requires_grad
        if held is not None:
            self._layout = layout_of(tensor)
            return
        with _torch.unobserved():
            is_small = tensor.numel() * tensor.itemsize <= ALWAYS_COPIED_BYTES
            self._saved = Saved(tensor.clone() if is_small else tensor, None)

    def restore(self) -> Tensor:
        tensor = self.held.peek(self._layout) if self.held else self._saved.unpack().detach()
        return tensor.requires_grad_(self._requires_grad)


class _ParameterState:
    """A small one is copied. Of a large one, a few elements show a write through `.data`."""

    def __init__(self, parameter: nn.Parameter) -> None:
        self._parameter, self._requires_grad = parameter, parameter.requires_grad
        self._version = _torch.version(parameter)
        is_plain = type(parameter) is nn.Parameter and _torch.has_storage(parameter)
        self._is_copied = is_plain and parameter.nbytes < LEAST_MOVED_BYTES
        has_values = self._is_copied or (is_plain and not dryrun.active())
        with _torch.unobserved():
            self._values = self._read().clone() if has_values else None

    def _read(self) -> Tensor:
        data = _torch.data_of(self._parameter)
        if self._is_copied:
            return data
        everything = _torch.bytes_of(data.untyped_storage())
        return everything[:: len(everything) // _SAMPLED_ELEMENTS | 1]

    def has_changed(self) -> bool:
        if self._is_copied:
            return False
        with _torch.unobserved():
            differs = self._values is not None and not self._read().cpu().equal(self._values.cpu())
        return differs or _torch.version(self._parameter) != self._version

    @contextmanager
    def as_before(self) -> Iterator[None]:
        parameter = self._parameter
        data, requires_grad = _torch.data_of(parameter), parameter.requires_grad
        parameter.requires_grad = self._requires_grad
        if self._is_copied and self._values is not None:
            _torch.set_data(parameter, self._values)
        try:
            yield
        finally:
            parameter.requires_grad = requires_grad
            if self._is_copied:
                _torch.set_data(parameter, data)
