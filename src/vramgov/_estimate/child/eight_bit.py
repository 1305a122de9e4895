"""The allocations of bitsandbytes' 8-bit Adam and int8 layers, without their arithmetic.

With these an estimate needs neither that library nor the RAM in which it converts weights.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from ..hollow import hollow

_LEAST_8_BIT_ELEMENTS = 4096
_ELEMENTS_PER_SCALE = 256


class Adam(torch.optim.Optimizer):
    def __init__(self, parameters: Iterable[Tensor]) -> None:
        super().__init__(parameters, {})

    def step(self, closure: Any = None) -> Any:
        for parameter in self.param_groups[0]["params"]:
            if parameter.grad is None or self.state[parameter]:
                continue
            is_large = parameter.numel() >= _LEAST_8_BIT_ELEMENTS
            for moment in "12":
                dtype = torch.uint8 if is_large else torch.float32
                self.state[parameter]["state" + moment] = torch.empty_like(parameter, dtype=dtype)
            for moment in "12" if is_large else "":
                scales = -(-parameter.numel() // _ELEMENTS_PER_SCALE)
                self.state[parameter]["absmax" + moment] = parameter.new_empty(
                    scales, dtype=torch.float32
                )


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, inputs: Tensor, weight: Tensor) -> Tensor:
        context.weight = weight
        halves = inputs.to(torch.half)
        quantized = torch.empty_like(halves, dtype=torch.int8)
        sums = quantized.new_empty(*inputs.shape[:-1], len(weight), dtype=torch.int32)
        return torch.empty_like(sums, dtype=torch.half).to(inputs.dtype)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient @ context.weight.to(gradient.dtype), None


class Int8Linear(nn.Linear):
    def __init__(self, inputs: int, outputs: int, bias: nn.Parameter | None) -> None:
        super().__init__(inputs, outputs, device="meta")
        self.weight = nn.Parameter(hollow((outputs, inputs), torch.int8), requires_grad=False)
        self.register_parameter("bias", bias)
        self.register_buffer("scales", torch.empty(outputs, dtype=torch.float32))

    def forward(self, inputs: Tensor) -> Tensor:
        outputs: Tensor = _Product.apply(inputs, self.weight)
        return outputs


def quantize(model: Any, head: nn.Module | None) -> None:
    """Every linear layer but the output layer, as transformers does."""
    for parent in list(model.modules()):
        for name, layer in parent.named_children():
            if type(layer) is nn.Linear and layer is not head:
                setattr(parent, name, Int8Linear(layer.in_features, layer.out_features, layer.bias))
            elif type(layer).__name__ == "Conv1D":  # GPT-2's transposed linear layer
                setattr(parent, name, Int8Linear(layer.nx, layer.nf, layer.bias))
