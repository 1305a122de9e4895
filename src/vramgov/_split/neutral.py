"""Conditions under which two runs of a function can be compared."""

import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch

from .. import _torch
from .recipe import Refusal

_UNIFORM_OR_NORMAL = {"rand", "rand_like", "randn", "randn_like", "uniform", "normal"}
_POSITIVE = {"exponential", "log_normal", "cauchy", "_standard_gamma"}
_WHOLE = {"randint", "randint_like", "random", "multinomial"}
_DROPOUT_RATES = ("dropout_p", "dropout")


class Neutral(_torch.DispatchMode):
    """Random operators give one constant, whatever the shape, and dropout drops nothing."""

    def __init__(self, level: float) -> None:
        super().__init__()
        self._level = level

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        schema = _torch.schema(func)
        for rate in _DROPOUT_RATES:
            if rate in schema.numbers:
                given = dict(zip(schema.arguments, args, strict=False)) | (kwargs or {})
                return func(**given | {rate: 0.0})
        result = func(*args, **kwargs or {})
        if not schema.random:
            return result

        given = schema.bind(args, kwargs or {})
        if schema.name == "native_dropout" and given["train"] is not False and given["p"] < 1:
            result[0].copy_(given["input"]).mul_(1 / (1 - given["p"]))
            result[1].fill_(True)
        elif schema.name == "bernoulli":
            result.fill_(1)
        elif schema.name in _UNIFORM_OR_NORMAL | _POSITIVE:
            low, high = given.get("from", 0), given.get("to", 1)
            result.fill_(low + self._level * (high - low))
        elif schema.name in _WHOLE:
            low = given.get("low", given.get("from", 0))
            result.fill_(low + int(self._level * ((given.get("high") or low) - low)))
        return result


@contextmanager
def probing(level: float) -> Iterator[None]:
    with warnings.catch_warnings(), torch.compiler.set_stance("force_eager"), Neutral(level):
        warnings.simplefilter("ignore")
        yield


def forward_only() -> AbstractContextManager[Any]:
    """The operators of training, in the memory of evaluation: nothing is saved for backward."""

    def refuse(_: None) -> torch.Tensor:
        raise Refusal("the function takes gradients itself, which the check cannot follow")

    return torch.autograd.graph.saved_tensors_hooks(lambda _: None, refuse)
