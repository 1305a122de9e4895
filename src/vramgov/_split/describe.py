"""Describes tensors and operator calls to the core."""

from typing import Any

import torch
from torch import Tensor

from .. import _core, _torch
from .calls import numbers, tensors_in, view_of

_SHAPE_OPTIONS = {"size", "stride", "repeats", "N", "dtype", "layout", "memory_format"}
_TF32_EPSILON = 2.0**-10


def describe_tensor(tensor: Tensor) -> _core.TensorView:
    number = _core.Number.INTEGER
    if tensor.is_floating_point() or tensor.is_complex():
        number = _core.Number.FLOATING
    elif tensor.dtype == torch.bool:
        number = _core.Number.BOOL
    return _core.TensorView(*view_of(tensor)[:4], tensor.itemsize, number, tensor.requires_grad)


def describe_call(
    schema: _torch.Schema,
    given: dict[str, Any],
    inputs: list[_core.Argument],
    result: Any,
    with_norms: bool,
) -> _core.Operator:
    outputs = list(tensors_in(result))
    options = {
        name: _integers(given[name])
        for name in schema.options
        if name not in _SHAPE_OPTIONS and given[name] is not None
    }
    return _core.Operator(
        schema.name,
        schema.pointwise,
        draws(schema, given),
        torch.is_grad_enabled(),
        _counts_up(schema, given),
        [] if schema.name == "lift_fresh" else inputs,
        list(map(describe_tensor, outputs)),
        options,
        [float(result)] if type(result) in (int, float) else numbers(schema, given),
        list(map(norm, outputs)) if with_norms else [],
    )


def draws(schema: _torch.Schema, given: dict[str, Any]) -> bool:
    """Attention and RNNs are tagged as random even without dropout."""
    return schema.random and given.get("dropout_p", given.get("dropout")) != 0


def norm(tensor: Tensor) -> float:
    values = tensor.coalesce().values() if tensor.is_sparse else tensor
    if not (values.is_floating_point() or values.is_complex()):
        values = values.float()
    return float(torch.linalg.vector_norm(values))


def epsilon(schema: _torch.Schema, output: Tensor) -> float:
    """The relative rounding of a floating-point output."""
    if output.is_cuda and output.dtype == torch.float32 and _may_use_tf32(schema.name):
        return _TF32_EPSILON
    return float(torch.finfo(output.dtype).eps) if output.itemsize > 1 else 0.125


def _may_use_tf32(name: str) -> bool:
    if name.endswith("mm"):
        return bool(torch.backends.cuda.matmul.fp32_precision == "tf32")
    return "convolution" in name or "rnn" in name


def _counts_up(schema: _torch.Schema, given: dict[str, Any]) -> bool:
    if schema.name == "arange":
        return bool(given.get("start", 0) == 0 and given.get("step", 1) == 1)
    tensor = given.get("self")
    if schema.name != "lift_fresh" or type(tensor) is not Tensor or tensor.dtype != torch.int64:
        return False
    return tensor.ndim == 1 and tensor.tolist() == list(range(len(tensor)))


def _integers(option: Any) -> list[int]:
    if isinstance(option, (list, tuple)):
        return list(map(int, option))
    return [hash(option) if isinstance(option, str | torch.dtype) else int(option)]
