"""Replaces a model's linear layers by quantised ones, without the RAM that converting takes.

4-bit layers are bitsandbytes' own. The others only make the allocations of such a layer.
"""

import importlib
import math
import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ... import _torch
from ..._core import InvalidInput
from ..hollow import hollow
from .quantization import Quantization

PACKED_NOTE = (
    "{} layers count with their packed weights and scales, and unpack one weight at a time. "
    "A fused kernel takes a little less."
)
_BLOCK = 64  # weights that share a scale in 4 bits
_NESTED_BLOCK = 256


class _Int8Product(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, inputs: Tensor, weight: Tensor) -> Tensor:
        context.save_for_backward(weight)
        halves = inputs.to(torch.half)
        quantized = torch.empty_like(halves, dtype=torch.int8)
        sums = quantized.new_empty(*inputs.shape[:-1], len(weight), dtype=torch.int32)
        return torch.empty_like(sums, dtype=torch.half).to(inputs.dtype)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient @ context.saved_tensors[0].to(gradient.dtype), None


class Int8Linear(nn.Linear):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(inputs, outputs, device="meta")
        self.weight = _frozen((outputs, inputs), torch.int8)
        self.register_buffer("scales", torch.empty(outputs, dtype=torch.float32))

    def forward(self, inputs: Tensor) -> Tensor:
        outputs: Tensor = _Int8Product.apply(inputs, self.weight)
        return outputs


class _PackedProduct(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, inputs: Tensor, packed: Tensor, outputs: int) -> Tensor:
        context.shape = outputs, inputs.shape[-1]
        context.save_for_backward(packed)
        return nn.functional.linear(inputs, packed.new_empty(context.shape, dtype=inputs.dtype))

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        weight = context.saved_tensors[0].new_empty(context.shape, dtype=gradient.dtype)
        return gradient @ weight, None, None


class PackedLinear(nn.Linear):
    def __init__(self, inputs: int, outputs: int, bits: float) -> None:
        super().__init__(inputs, outputs, device="meta")
        self.weight = _packed(torch.Size((outputs, inputs)), bits)

    def forward(self, inputs: Tensor) -> Tensor:
        outputs: Tensor = _PackedProduct.apply(inputs, self.weight, self.out_features)
        return outputs


def quantize(model: Any, head: nn.Module | None, how: Quantization, dtype: torch.dtype) -> None:
    """Every linear layer but the output layer, as in transformers. `dtype` is that of the rest."""
    for path, layer in list(model.named_modules()):
        if layer is head or any(_names(pattern, path) for pattern in how.skipped):
            continue
        if type(layer) is nn.Linear or type(layer).__name__ == "Conv1D":  # GPT-2's, transposed
            is_plain = type(layer) is nn.Linear
            outputs, inputs = layer.weight.shape if is_plain else layer.weight.shape[::-1]
            small = _layer(inputs, outputs, how, dtype)
            small.register_parameter("bias", layer.bias)
            if path:
                model.set_submodule(path, small)
        elif how.layer == "packed" and type(layer).__name__.endswith("Experts"):
            _pack_experts(layer, how.bits)
    if how.layer == "4-bit":
        model.is_loaded_in_4bit = True  # by which peft chooses its layers


def full_size(parameter: Any) -> int:
    """The number of weights that it stands for."""
    shape = getattr(getattr(parameter, "quant_state", None), "shape", None)
    return math.prod(shape or getattr(parameter, "full_shape", parameter.shape))


def tensor_tables(module: nn.Module) -> Iterator[dict[str, Any]]:
    """Those of its parameters and buffers, and of a 4-bit layer's scales."""
    yield from _torch.tensor_tables(module)
    state = vars(module).get("quant_state")
    while state is not None:
        yield vars(state)
        state = getattr(state, "state2", None)


def _names(pattern: str, path: str) -> bool:
    if pattern.startswith("re:"):
        return re.match(pattern[3:], path) is not None
    parts = re.escape(pattern).replace(r"\*", "[^.]+")
    return re.search(rf"(^|\.){parts}($|\.)", path) is not None


def _layer(inputs: int, outputs: int, how: Quantization, dtype: torch.dtype) -> nn.Module:
    if how.layer == "int8":
        return Int8Linear(inputs, outputs)
    if how.layer == "packed":
        return PackedLinear(inputs, outputs, how.bits)
    try:
        bnb = importlib.import_module("bitsandbytes")
    except ImportError:
        raise InvalidInput("4-bit weights need bitsandbytes: pip install bitsandbytes") from None
    compute_dtype = getattr(torch, (how.compute_dtype or "").removeprefix("torch."), dtype)
    options: dict[str, Any] = {"compress_statistics": how.has_nested_scales, "quant_type": how.name}
    layer: Any = bnb.nn.Linear4bit(inputs, outputs, False, compute_dtype, device="meta", **options)
    packed = hollow(((inputs * outputs + 1) // 2, 1), torch.uint8)
    state = layer.quant_state = _scales_of_4_bits(torch.Size((outputs, inputs)), how, dtype)
    layer.weight = bnb.nn.Params4bit(
        packed, False, state, module=layer, bnb_quantized=True, **options
    )
    found: nn.Module = layer
    return found


def _scales_of_4_bits(shape: torch.Size, how: Quantization, dtype: torch.dtype) -> Any:
    new_state = importlib.import_module("bitsandbytes.functional").QuantState
    blocks = -(-shape.numel() // _BLOCK)
    state = new_state(
        _frozen((blocks,), torch.uint8 if how.has_nested_scales else torch.float32),
        shape,
        torch.zeros(16),
        _BLOCK,
        how.name,
        dtype,
    )
    if how.has_nested_scales:
        scales = _frozen((-(-blocks // _NESTED_BLOCK),), torch.float32)
        state.state2 = new_state(scales, None, torch.zeros(256), _NESTED_BLOCK, None, torch.float32)
        state.offset, state.nested = torch.zeros(()), True
    return state


def _pack_experts(experts: nn.Module, bits: float) -> None:
    """Their weights are stacked in tensors of three dimensions, which a call unpacks."""
    forms = {
        name: (weight.shape, weight.dtype)
        for name, weight in experts.named_parameters(recurse=False)
        if weight.dim() == 3
    }
    for name, (shape, _) in forms.items():
        delattr(experts, name)
        experts.register_parameter(f"{name}_packed", _packed(shape, bits))

    def unpack(module: nn.Module, args: Any) -> None:
        for name, (shape, dtype) in forms.items():
            setattr(module, name, getattr(module, f"{name}_packed").new_empty(shape, dtype=dtype))

    def drop(module: nn.Module, args: Any, result: Any) -> None:
        for name in forms:
            vars(module).pop(name, None)

    experts.register_forward_pre_hook(unpack)
    experts.register_forward_hook(drop, always_call=True)


def _packed(shape: torch.Size, bits: float) -> nn.Parameter:
    weight = _frozen((math.ceil(shape.numel() * bits / 8),), torch.uint8)
    weight.full_shape = shape  # type: ignore[attr-defined]
    return weight


def _frozen(shape: tuple[int, ...], dtype: torch.dtype) -> nn.Parameter:
    """As a parameter, its values are not followed to the device."""
    return nn.Parameter(hollow(shape, dtype), requires_grad=False)
