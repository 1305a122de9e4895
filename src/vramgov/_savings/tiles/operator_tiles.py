"""Tiles for operators that are too large by themselves, within a module that stays whole."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ... import _torch


class OperatorTiles(TorchFunctionMode):
    """It is active during the module's call.

    `count_tiles` gets what the operators would take, and what stays whole in any case. 0 is none.
    """

    def __init__(self, count_tiles: Callable[[int, int], int]) -> None:
        super().__init__()
        self.count_tiles = count_tiles
        self._place = _torch.saving_hook(), _torch.in_autograd_function()

    def applies(self) -> bool:
        """Not in an `autograd.Function` or a checkpoint inside the module. A second run of that
        would go without tiles."""
        return (_torch.saving_hook(), _torch.in_autograd_function()) == self._place and not (
            _torch.is_abstract_run()
            or _torch.is_transformed()
            or _torch.has_forward_gradients()
            or _torch.has_users_saving_hook()
        )

    def call(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with self:
            return forward(*args, **kwargs)


def is_plain(value: Any) -> bool:
    return type(value) in (Tensor, nn.Parameter) and _torch.is_plain(value)
