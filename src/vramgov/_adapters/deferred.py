"""Calls such as `self.log`, which wait for the step's end and get the whole batch's values."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from .._batch.tree import map_tensors

LoggedCall = tuple[dict[int, Any], dict[str, Any]]


class DeferredLog:
    """It stands in for a framework's `log`. The function returns what `take` gives, as extras."""

    def __init__(self) -> None:
        self._calls: list[LoggedCall] = []

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        self._calls.append(map_tensors(Tensor, _as_it_is_now, (dict(enumerate(args)), kwargs)))

    def take(self) -> list[LoggedCall]:
        calls, self._calls = self._calls, []
        return calls


def make_calls(log: Callable[..., Any], calls: list[LoggedCall]) -> None:
    for args, kwargs in calls:
        log(*args.values(), **kwargs)


def _as_it_is_now(tensor: Tensor) -> Tensor:
    return tensor.detach().clone()
