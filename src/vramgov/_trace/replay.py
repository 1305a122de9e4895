"""Computes what follows from the batch alone, by repeating the few operators that led to it."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._batch.tree import tensors_in
from .._memory.transfers import to_device
from .calls import OperatorCall, View, as_view, takes_only_shapes

_HOST = torch.device("cpu")


class Tap(NamedTuple):
    """A tensor as it was after so many of a trace's calls."""

    after: int
    source: View | Tensor


class Program:
    """For batches of the traced one's shapes. It runs on the host as far as its inputs are there,
    and so does not wait for a GPU. Draws are made on the device that the function makes them on."""

    def __init__(
        self, calls: Sequence[OperatorCall], leaves: dict[View, int], taps: Sequence[Tap]
    ) -> None:
        """The taps are in the order of the calls."""
        self._steps: list[OperatorCall | View | Tensor] = []
        needed: set[int] = set()
        waiting = list(taps)
        for after in range(taps[-1].after if taps else -1, -1, -1):
            while waiting and waiting[-1].after == after:
                self._steps.append(waiting.pop().source)
                needed.add(as_view(self._steps[-1]).storage)  # type: ignore[arg-type]
            if after and not needed.isdisjoint((call := calls[after - 1]).written_storages()):
                self._steps.append(call)
                needed.update(as_view(item).storage for item in call.sources())
        self._steps.reverse()
        self._leaves = {
            view.storage: leaf for view, leaf in leaves.items() if view.storage in needed
        }
        self._writes = any(
            isinstance(step, OperatorCall) and step.schema.written for step in self._steps
        )
        #: Whether it uses tensors from outside the function.
        self.has_constants = any(
            isinstance(item, Tensor)
            for step in self._steps
            for item in (step.sources() if isinstance(step, OperatorCall) else [step])
        )

    def run(self, leaves: Sequence[Any]) -> Iterator[Tensor]:
        """Gives each tap's value as soon as it is known."""
        storages = {
            storage: leaves[leaf].clone(memory_format=torch.contiguous_format)
            if self._writes
            else leaves[leaf].contiguous()
            for storage, leaf in self._leaves.items()
        }
        for step in self._steps:
            if isinstance(step, OperatorCall):
                _repeat(step, storages)
            else:
                value = _load(step, storages)
                yield value.clone() if self._writes else value


def _load(item: View | Tensor, storages: dict[int, Tensor]) -> Tensor:
    if isinstance(item, Tensor):
        return item
    base = storages[item.storage]
    if base.shape == item.sizes and base.stride() == item.strides and not item.offset:
        return base
    return base.as_strided(item.sizes, item.strides, int(base.storage_offset()) + item.offset)


def _repeat(call: OperatorCall, storages: dict[int, Tensor]) -> None:
    schema, given = call.schema, call.arguments.copy()
    if schema.name == "lift_fresh":
        storages[call.outputs[0].storage] = given["self"].clone()
        return
    device, sources = _HOST, call.sources()
    for item in sources:
        tensor = item if isinstance(item, Tensor) else storages[item.storage]
        device = device if tensor.is_cpu else tensor.device
    if schema.random:
        device = call.device
    for item in sources if device is not _HOST else ():
        if isinstance(item, View) and storages[item.storage].device != device:
            storages[item.storage] = to_device(storages[item.storage], device)

    def load(item: Any) -> Any:
        if not isinstance(item, Tensor | View):
            return item
        if takes_only_shapes(schema):
            return _empty_like(as_view(item), device, keeps_shape=schema.name.endswith("_like"))
        tensor = _load(item, storages)
        return tensor if tensor.device == device else to_device(tensor, device)

    for name in schema.tensors:
        value = given[name]
        given[name] = list(map(load, value)) if type(value) is list else load(value)
    if "device" in given:
        given["device"] = device
    if "pin_memory" in given:
        given["pin_memory"] = None
    result = schema.call(**given)
    for view, tensor in zip(call.outputs, tensors_in(result), strict=True):
        if view.storage not in storages:
            is_as_traced = tensor.stride() == view.strides
            storages[view.storage] = (
                tensor if is_as_traced else _empty_like(view, tensor.device).copy_(tensor)
            )


def _empty_like(view: View, device: torch.device, keeps_shape: bool = True) -> Tensor:
    sizes, strides = view[1:3] if keeps_shape else ((), ())
    return torch.empty_strided(sizes, strides, dtype=view.dtype, device=device)
