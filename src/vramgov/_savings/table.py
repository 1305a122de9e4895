"""Gives a forward pass copies of the weights that are away, and sends their gradients back."""

from collections.abc import Callable
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor

from .. import _torch
from .._layout import layout_of
from .held import Held
from .mover import Mover, Ready


class Table(dict[str, Any]):
    """A module's parameters. An attribute is looked up by name, and `parameters()` is not."""

    def __init__(
        self, table: dict[str, Any], substitute: Callable[[Any], Any], device: torch.device
    ) -> None:
        super().__init__(table)
        self._device = device
        self._substitute = substitute

    @_torch.uncompiled
    def __getitem__(self, name: str) -> Any:
        return self._substitute(super().__getitem__(name))

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, ([*self.items()],)

    def __deepcopy__(self, memo: dict[int, Any]) -> dict[str, Any]:
        """A copy of the model is not wrapped, so it needs all its weights on the device."""
        table = deepcopy(self.copy(), memo)
        for one in table.values():
            if one is not None and one.device != self._device:
                one.data = one.data.to(self._device)
        return table

    def copy(self) -> dict[str, Any]:
        return dict(self.items())


def device_copy(parameter: Tensor, held: Held, mover: Mover, openly: bool) -> Tensor:
    """Its gradient goes to the parameter."""

    def fetch() -> Tensor:
        if not openly:
            return held.tensor(layout_of(parameter))
        copy = parameter.detach().to(mover.device, non_blocking=True, copy=True)
        held.keep(copy.untyped_storage())
        return copy

    if not (parameter.requires_grad and torch.is_grad_enabled()):
        if not torch.is_inference_mode_enabled():
            return fetch()
        with torch.inference_mode(False), torch.no_grad():  # or no version would show a write
            return fetch()
    sent: list[Ready] = []
    if mover.on_gpu:
        # Autograd calls this on the host's thread, so the card's goes on to the next block.
        parameter = parameter.view_as(parameter)
        parameter.register_hook(lambda _: sent.pop().synchronize() if sent else None)  # type: ignore[union-attr]
    copy: Tensor = _Fetch.apply(parameter, fetch, held, mover, sent)
    return copy


class _Fetch(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, parameter: Tensor, fetch: Any, held: Held, *parts: Any) -> Any:
        context.parts = _torch.data_of(parameter), held.on_gradient, *parts
        return fetch()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Any:
        like, on_gradient, mover, sent = context.parts
        if gradient.requires_grad or gradient.layout is not torch.strided:
            return gradient.to(like.device), None, None, None, None
        lower, ready = mover.send(gradient, mover.lower_like(like))
        if on_gradient:
            on_gradient()
        sent += [ready] if ready else []
        return lower, None, None, None, None
