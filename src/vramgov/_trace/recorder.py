"""Records the operators of one call of the user's function."""

import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from .. import _torch
from .._batch.batch import map_leaves
from .._batch.tree import tensors_in
from .._torch.hollow import HollowTensor
from .callers import Caller, find_caller
from .calls import LONGEST_LITERAL, OperatorCall, Refusal, View, view_of
from .trace import ModuleCall, Trace

LARGEST_CONSTANT_BYTES = 1 << 20
_HOST = torch.device("cpu")


class Recorder(_torch.DispatchMode):
    """The operators run as they always do. It needs memory for that, and so a few samples."""

    def __init__(
        self, samples: int, leaves: list[Any], before_write: Callable[[Tensor], None]
    ) -> None:
        super().__init__()
        self.trace = Trace(samples, batch_leaves=leaves)
        self._before_write = before_write
        self._entry: Any = None
        self._made: set[int] = set()  # storages
        self._outside_views: set[View] = set()
        self._pins: list[object] = []
        self._open_modules: list[int] = []
        self._returns: Counter[nn.Module] = Counter()
        self._thread = threading.get_ident()

    def place(self, device: torch.device | None) -> list[Any]:
        """What the function gets for the batch's leaves. Without a device, each keeps its own."""
        leaves = self.trace.batch_leaves
        placed = map_leaves(lambda leaf: self._stand_in(leaf, device or leaf.device), leaves)
        for index, tensor in enumerate(placed):
            if isinstance(tensor, Tensor):
                self.trace.leaves[view_of(tensor)] = index
                self._note_made(tensor)
        return placed

    def _stand_in(self, leaf: Tensor, device: torch.device) -> Tensor:
        return leaf.detach().to(device, copy=True, memory_format=torch.contiguous_format)

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Around the call. The frame that enters it makes the call."""
        self._entry = sys._getframe(2)
        hooks = nn.modules.module
        try:
            with (
                hooks.register_module_forward_pre_hook(self._on_module_call),
                hooks.register_module_forward_hook(self._on_module_return),
                self,
            ):
                yield
        finally:
            self._entry = None

    @property
    def is_recording(self) -> bool:
        return self._entry is not None

    def is_outside(self, view: View) -> bool:
        return view.storage not in self._made

    def caller(self) -> Caller:
        return find_caller(self._entry)

    def _on_module_call(self, *_: object) -> None:
        if threading.get_ident() == self._thread:
            self._open_modules.append(len(self.trace.calls))

    def _on_module_return(self, module: nn.Module, *_: object) -> None:
        if threading.get_ident() == self._thread:
            start, calls = self._open_modules.pop(), self.trace.calls
            if len(calls) > start and not calls[-1].caller.is_compiled:
                nth = self._returns[module]
                self.trace.module_calls.append(ModuleCall(module, nth, start, len(calls)))
            self._returns[module] += 1

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        schema, kwargs = _torch.schema(func), kwargs or {}
        if schema.name.startswith(("prim::", "profiler::")):
            return func(*args, **kwargs)
        return self._dispatch(schema, args, kwargs, self.caller())

    def _dispatch(
        self, schema: _torch.Schema, args: tuple[Any, ...], kwargs: dict[str, Any], caller: Caller
    ) -> Any:
        call = self._begin_call(schema, args, kwargs, caller)
        result = schema.op(*args, **kwargs)
        call.result = result if type(result) in (int, float) else None
        self._end_call(call, result)
        return result

    def _begin_call(
        self, schema: _torch.Schema, args: tuple[Any, ...], kwargs: dict[str, Any], caller: Caller
    ) -> OperatorCall:
        given = schema.bind(args, kwargs)
        call = OperatorCall(
            schema, given, (), caller, len(self.trace.api_calls), _HOST, (), torch.is_grad_enabled()
        )
        for name in schema.tensors:
            value, is_written = given[name], name in schema.written and not schema.is_view
            if type(value) is list or type(value) is tuple:
                given[name] = [self._describe(call, item, is_written) for item in value]
            else:
                given[name] = self._describe(call, value, is_written)
        if device := given.get("device"):
            is_open = device.type == "cuda" and device.index is None
            call.device = torch.device("cuda", torch.cuda.current_device()) if is_open else device
        return call

    def _describe(self, call: OperatorCall, tensor: Any, is_written: bool) -> Any:
        if not isinstance(tensor, Tensor):
            return tensor
        view = view_of(tensor)
        if not tensor.is_cpu:
            call.device = tensor.device
        if tensor.requires_grad:
            call.needs_gradient += (view,)
        if view.storage in self._made:
            return view
        if call.schema.name == "lift_fresh" and tensor.untyped_storage().resizable():
            return tensor.clone() if tensor.numel() <= LONGEST_LITERAL else view
        if not tensor.is_leaf and view not in self._outside_views:
            raise Refusal(
                f"the function uses a tensor{call.caller} that was computed from parameters "
                "outside it, and only one backward pass can go through that"
            )
        if is_written:
            self._before_write(tensor)
        if tensor.requires_grad:
            self.trace.trained.add(view.storage)
        is_weight = tensor.requires_grad or isinstance(tensor, nn.Parameter)
        if is_weight or is_written or not _is_small(tensor):
            self.trace.unknown.add(view.storage)
        return view if view.storage in self.trace.unknown else tensor

    def _end_call(self, call: OperatorCall, result: Any) -> None:
        tensors = tensors_in(result)
        call.outputs = tuple(map(view_of, tensors))
        if call.schema.name == "lift_fresh" and not tensors[0].untyped_storage().resizable():
            return  # it is a view of a numpy array, and so outside the function
        if call.schema.is_view:
            self._outside_views.update(call.outputs)
        else:
            for tensor in tensors[len(call.schema.returned) :]:
                self._note_made(tensor)
        self.trace.calls.append(call)

    def _note_made(self, tensor: Tensor) -> None:
        self._made.add(view_of(tensor).storage)
        if type(tensor) is not HollowTensor and _torch.has_storage(tensor):
            self._pins.append(_torch.pin_storage_id(tensor))


def _is_small(tensor: Tensor) -> bool:
    return (
        type(tensor) is Tensor
        and _torch.has_storage(tensor)
        and (tensor.untyped_storage().nbytes() <= LARGEST_CONSTANT_BYTES)
    )
