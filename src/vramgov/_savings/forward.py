"""Stands before a module's `forward`."""

import functools
from typing import Any

import torch
from torch import nn


class ForwardInterceptor:
    """It has the signature of the method, and a copy of the module gets the method itself."""

    def __init__(self, executor: Any, module: nn.Module) -> None:
        self.executor, self._module, self._forward = executor, module, module.forward
        self._own = vars(module).get("forward")
        self._is_retired = False
        functools.update_wrapper(self, self._forward, updated=())

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._is_retired:
            return self._forward(*args, **kwargs)
        call = self.executor.passes.call
        if torch.compiler.is_dynamo_compiling():
            call = torch.compiler.disable(call)
        return call(self._module, self._forward, args, kwargs)

    def retire(self) -> None:
        self._is_retired = True
        if vars(self._module).get("forward") is self:
            del self._module.forward
            if self._own is not None:
                self._module.forward = self._own

    def __reduce__(self) -> tuple[Any, ...]:
        return _plain_forward, (self._module, self._own)


def _plain_forward(module: nn.Module, own: Any) -> Any:
    return own or type(module).forward.__get__(module)
