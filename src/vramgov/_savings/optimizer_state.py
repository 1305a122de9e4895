"""The tensors that an optimizer keeps for a parameter, and which of them move with it."""

from collections.abc import Container
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer


class OptimizerState:
    def __init__(self, optimizer: Optimizer | None) -> None:
        self._optimizer = optimizer

    def of(self, parameter: Tensor) -> dict[str, Any]:
        state = self._optimizer.state.get(parameter) if self._optimizer else None
        return state if isinstance(state, dict) else {}

    def tensors_of(self, parameter: Tensor) -> list[Tensor]:
        return [*filter(torch.is_tensor, self.of(parameter).values())]

    def moving_with(self, parameter: Tensor) -> list[Tensor]:
        return [tensor for tensor in self.tensors_of(parameter) if tensor.shape == parameter.shape]

    def bring_the_rest(self, parameters: Container[Tensor], device: torch.device) -> None:
        """What does not move with its parameter belongs on the device, or with the counts."""
        for options in self._optimizer.param_groups if self._optimizer else ():
            counts_on_device = options.get("fused") or options.get("capturable")
            for parameter in filter(parameters.__contains__, options["params"]):
                state = self.of(parameter)
                for key, value in state.items():
                    is_apart = torch.is_tensor(value) and value.shape != parameter.shape
                    if is_apart and (key != "step" or counts_on_device):
                        state[key] = value.to(device)
