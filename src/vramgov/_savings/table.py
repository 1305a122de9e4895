"""Gives a forward pass copies of the weights that are away."""

from collections.abc import Callable
from copy import deepcopy
from typing import Any

import torch

from .. import _torch
from .parts import CompositeLayer, is_composite, parts_of


class ParameterTable(dict[str, Any]):
    """A module's parameters. An attribute is looked up by name, and `parameters()` is not."""

    def __init__(
        self,
        table: dict[str, Any],
        substitute: Callable[[Any], Any],
        device: torch.device,
        layer: CompositeLayer | None,
    ) -> None:
        super().__init__(table)
        self._device, self._layer = device, layer
        self._substitute = substitute

    @_torch.not_compiled(recursive=True)
    def __getitem__(self, name: str) -> Any:
        return self._substitute(super().__getitem__(name))

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, ([*self.items()],)

    def __deepcopy__(self, memo: dict[int, Any]) -> dict[str, Any]:
        """A copy of the model is not wrapped, so it needs all its weights on the device."""
        table = deepcopy(self.copy(), memo)
        weights = [weight for weight in table.values() if weight is not None]
        parts = [part for weight in weights for part in parts_of(weight)]
        if self._layer:  # its attributes get these copies when their turn comes
            parts += [deepcopy(part, memo) for _, _, part in self._layer.places()]
        for part in parts:
            if part.device != self._device:
                part.data = part.data.to(self._device)
        for weight in filter(_torch.is_wrapper, filter(is_composite, weights)):
            _torch.set_wrapper_device(weight, self._device)
        return table

    def copy(self) -> dict[str, Any]:
        return dict(self.items())
