"""Gives a forward pass copies of the weights that are away."""

from collections.abc import Callable
from copy import deepcopy
from typing import Any

import torch

from .. import _torch


class ParameterTable(dict[str, Any]):
    """A module's parameters. An attribute is looked up by name, and `parameters()` is not."""

    def __init__(
        self, table: dict[str, Any], substitute: Callable[[Any], Any], device: torch.device
    ) -> None:
        super().__init__(table)
        self._device = device
        self._substitute = substitute

    @_torch.not_compiled(recursive=True)
    def __getitem__(self, name: str) -> Any:
        return self._substitute(super().__getitem__(name))

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, ([*self.items()],)

    def __deepcopy__(self, memo: dict[int, Any]) -> dict[str, Any]:
        """A copy of the model is not wrapped, so it needs all its weights on the device."""
        table = deepcopy(self.copy(), memo)
        for weight in table.values():
            if weight is not None and weight.device != self._device:
                weight.data = weight.data.to(self._device)
        return table

    def copy(self) -> dict[str, Any]:
        return dict(self.items())
