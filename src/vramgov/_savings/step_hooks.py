"""Takes an optimizer's step over. The user's own hooks and closure run as they always do."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from .. import _torch


class StepHooks:
    """They call `step` before the optimizer would step, and then show that one no parameters."""

    def __init__(
        self, optimizer: Optimizer, is_due: Callable[[], bool], step: Callable[[], None]
    ) -> None:
        self._optimizer, self._is_due, self._step = optimizer, is_due, step
        self._hidden: list[list[Tensor]] = []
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
        if optimizer is not self._optimizer or not self._is_due():
            return None
        closure = kwargs.get("closure", args[1] if len(args) > 1 else None)
        with torch.enable_grad():
            loss = closure() if closure else None
        with torch.no_grad():
            self._step()
        self._hidden = [group["params"] for group in optimizer.param_groups]
        for group in optimizer.param_groups:
            group["params"] = []
        return (optimizer,), {"closure": lambda: loss}

    def _after(self, optimizer: Optimizer, *_: Any) -> None:
        for group, parameters in zip(optimizer.param_groups, self._hidden, strict=False):
            group["params"] = parameters
        self._hidden = []
