"""Packs a live module for the dry run. Its large tensors stay behind, and it is left as it is."""

import io
import pickle
from typing import Any

import cloudpickle  # type: ignore[import-untyped]
import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import is_parametrized

from .. import _torch
from .._batch.tree import Tree
from .._core import InvalidInput
from .hollow import hollow, is_large

UNCOMPILED_NOTE = (
    "The job calls torch.compile, and these figures are for it uncompiled. Compiled code usually "
    "keeps fewer activations, but CUDA graphs and autotuning can take more."
)


def pack(model: nn.Module, inputs: Any, loss: Any) -> bytes:
    buffer = io.BytesIO()
    pickler = _Pickler(buffer)
    try:
        pickler.dump(model)
        loose = _loose_in(model, pickler.take_tensors())
        pickler.dump(inputs)
        pickler.take_tensors()
        pickler.dump(loss)
        pickler.dump(loose + pickler.take_tensors())
        pickler.dump([UNCOMPILED_NOTE] * any(map(_torch.is_compiled, model.modules())))
    except Exception as error:
        raise InvalidInput(
            f"the model cannot be copied to the dry run ({type(error).__name__}: {error}). Give a "
            'function that builds it instead, as "module:function".'
        ) from error
    return buffer.getvalue()


def unpack(packed: bytes) -> list[Any]:
    """The model, its inputs, its loss, the tensors that `to()` would not move, and notes."""
    unpickler = pickle.Unpickler(io.BytesIO(packed))
    return [unpickler.load() for _ in range(5)]


def _loose_in(model: nn.Module, tensors: list[Tensor]) -> list[Tensor]:
    """Tensors that `to()` misses: those on a GPU, and plain attributes on the weights' device."""
    moved = {*model.parameters(), *model.buffers()}
    homes = {tensor.device for tensor in moved}
    attributes = {id(value) for module in model.modules() for value in vars(module).values()}
    return [
        tensor
        for tensor in tensors
        if tensor not in moved
        and (tensor.is_cuda or (id(tensor) in attributes and tensor.device in homes))
    ]


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self._tensors: list[Tensor] = []

    def take_tensors(self) -> list[Tensor]:
        """The tensors that were first seen since the last call."""
        tensors, self._tensors = self._tensors, []
        return tensors

    def reducer_override(self, thing: Any) -> Any:
        if isinstance(thing, nn.Module) and is_parametrized(thing):  # which refuses to be pickled
            return object.__new__, (type(thing),), vars(thing)
        if isinstance(thing, nn.Module) and (inner := _torch.uncompiled(thing)) is not thing:
            return _itself, (inner,)
        if type(thing) not in (Tensor, nn.Parameter):
            return super().reducer_override(thing)
        self._tensors.append(thing)
        is_parameter = isinstance(thing, nn.Parameter)
        trains = thing.requires_grad and thing.is_leaf
        if is_large(thing) or thing.is_meta:
            strides = torch.empty_like(thing, device="meta").stride()
            return _blank, (tuple(thing.shape), strides, thing.dtype, is_parameter, trains)
        if thing.layout is not torch.strided:
            return NotImplemented
        data = thing.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().tobytes()
        return _filled, (data, tuple(thing.shape), thing.dtype, is_parameter, trains)


def _itself(module: nn.Module) -> nn.Module:
    return module


def _blank(
    shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype, *role: bool
) -> Tensor:
    return _as(hollow(shape, dtype).as_strided(shape, strides), *role)


def _filled(data: bytes, shape: tuple[int, ...], dtype: torch.dtype, *role: bool) -> Tensor:
    values = torch.frombuffer(bytearray(data), dtype=dtype) if data else torch.empty(0, dtype=dtype)
    return _as(values.view(shape).detach(), *role)


def _as(tensor: Tensor, is_parameter: bool, trains: bool) -> Tensor:
    return nn.Parameter(tensor, trains) if is_parameter else tensor.requires_grad_(trains)


def samples_in(example: Any) -> int:
    if not (tensors := batched_tensors(example)):
        raise InvalidInput("inputs must hold a tensor whose first dimension is the batch.")
    return len(tensors[0])


def batched_tensors(example: Any) -> list[Tensor]:
    return [leaf for leaf in Tree(example, "inputs").leaves if torch.is_tensor(leaf) and leaf.dim()]
