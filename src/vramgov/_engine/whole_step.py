"""Holds a Ctrl-C back during an optimizer's step that the user's loop or a framework takes."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.optim import Optimizer

from .._signals import uninterruptible


def protect_step(
    optimizer: Optimizer | None, after: Callable[[], object] = bool
) -> Callable[[], None]:
    """Until the result is called. Step hooks cannot do it, since none runs after an error."""
    if optimizer is None:
        return lambda: None
    own, reference = vars(optimizer).get("step"), weakref.ref(optimizer)

    afterwards = [after]  # a scheduler may wrap the step in turn, and so keep it in place

    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        inner = own or functools.partial(type(self).step, self)
        if torch.compiler.is_compiling():
            return inner(*args, **kwargs)
        with uninterruptible():
            result = inner(*args, **kwargs)
            for function in afterwards:
                function()
            return result

    # A bound method would be a cycle, which keeps the optimizer's state until a collection.
    @functools.wraps(own or type(optimizer).step)
    def step(*args: Any, **kwargs: Any) -> Any:
        return method(reference(), *args, **kwargs)

    vars(step)["__func__"] = method  # schedulers and Accelerate take it for a bound method
    vars(optimizer)["step"] = step

    def remove() -> None:
        afterwards.clear()
        attributes = vars(alive) if (alive := reference()) else {}
        if attributes.get("step") is step:
            del attributes["step"]
            if own:
                attributes["step"] = own

    return remove
