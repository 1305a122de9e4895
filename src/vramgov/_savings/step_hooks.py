"""Takes an optimizer's step over. The user's own hooks and closure run as they always do."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from .. import _torch
from .._core import InvalidInput


class StepHooks:
    """They call `step` before the optimizer would step, and then show that one no parameters."""

    def __init__(
        self, optimizer: Optimizer, is_due: Callable[[bool], bool], step: Callable[[], None]
    ) -> None:
        self._optimizer, self._is_due, self._step = optimizer, is_due, step
        self._hidden: list[list[Tensor]] = []
        self._inner_steps = 0  # of base classes, which run the hooks again
        self._handles = [
            optimizer.register_step_pre_hook(self._before),
            optimizer.register_step_post_hook(self._after),
        ]

    def stay_innermost(self) -> None:
        """The user's own hooks must see the parameters."""
        _torch.make_step_hooks_innermost(*self._handles)

    def remove(self) -> None:
        while self._handles:
            self._handles.pop().remove()

    def _before(self, optimizer: Optimizer, args: Any, kwargs: dict[str, Any]) -> Any:
        if optimizer is not self._optimizer:
            return None
        if self._hidden:
            self._inner_steps += 1
        closure = kwargs.get("closure", args[1] if len(args) > 1 else None)
        if self._hidden or not self._is_due(closure is not None):
            return None
        if len(args) > 2 or kwargs.keys() - {"closure"}:
            raise InvalidInput("A step in slices takes no argument but a closure.")
        with torch.enable_grad():
            loss = closure() if closure else None
        with torch.no_grad():
            self._step()
        self._hidden = [group["params"] for group in optimizer.param_groups]
        for group in optimizer.param_groups:
            group["params"] = []
        return (optimizer,), {"closure": lambda: loss} if closure else {}

    def _after(self, optimizer: Optimizer, *_: Any) -> None:
        if self._inner_steps:
            self._inner_steps -= 1
            return
        for group, parameters in zip(optimizer.param_groups, self._hidden, strict=False):
            group["params"] = parameters
        self._hidden = []
