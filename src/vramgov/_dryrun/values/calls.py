"""A call of a torch function, kept so that it can run on the CPU later."""

from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor

from ..._torch.layout import layout_of
from .contents import (
    Doubt,
    Operand,
    StandIn,
    StorageValues,
    contents_of,
    is_known,
    is_on_device,
    is_real,
    on_the_host,
)

_CPU = torch.device("cpu")
_PLAIN = (int, float, bool, type(None), torch.dtype, torch.Size)
_DROPPED_OPTIONS = ("device", "generator", "pin_memory", "out")


class Assumptions(Protocol):
    """What a deferred call assumes for values that will be gone when it runs."""

    @property
    def stand_in(self) -> StandIn: ...
    def seed(self) -> int: ...
    def snapshot(self, on_host: Tensor) -> Tensor | Operand: ...


class DeferredCall:
    __slots__ = ("_arguments", "_assumptions", "_function", "_results", "_seed", "operands")

    def __init__(
        self,
        function: Callable[..., Any],
        args: Any,
        kwargs: dict[str, Any],
        assumptions: Assumptions,
    ) -> None:
        self._function = function
        self._assumptions = assumptions
        self._seed = assumptions.seed()
        self._results: Any = None
        self.operands: list[Operand] = []
        if kwargs:
            kwargs = {
                name: self._keep(option)
                for name, option in kwargs.items()
                if name not in _DROPPED_OPTIONS
            }
        self._arguments = ([self._keep(argument) for argument in args], kwargs)

    def _keep(self, value: Any) -> Any:
        kind = type(value)
        if kind in _PLAIN:
            return value
        if is_on_device(value):
            layout = layout_of(value)
            self.operands.append(Operand(contents_of(value), layout, self._assumptions.stand_in))
            return self.operands[-1]
        if isinstance(value, Tensor):
            # A subclass on the device could not be copied, and must not be kept alive.
            return self._snapshot(value) if value.is_cpu else None
        if isinstance(value, tuple | list):
            return (list if kind is list else tuple)([self._keep(item) for item in value])
        if kind is slice:
            return slice(*self._keep((value.start, value.stop, value.step)))
        if kind.__name__ == "ndarray":  # which the job may refill
            return value.copy()
        return _CPU if kind is torch.device else value

    def _snapshot(self, value: Tensor) -> Tensor | Operand:
        with on_the_host():
            kept = self._assumptions.snapshot(value)
        if isinstance(kept, Operand):
            self.operands.append(kept)
        return kept

    @property
    def doubt(self) -> Doubt:
        return max([operand.doubt for operand in self.operands], default=Doubt.NONE)

    @property
    def depth(self) -> int:
        known = [
            operand.contents.depth
            for operand in self.operands
            if isinstance(operand.contents, StorageValues)
        ]
        return 1 + max(known, default=0)

    @property
    def reads_unknown_reals(self) -> bool:
        return any(
            operand.contents is None and is_real(operand.layout.dtype) for operand in self.operands
        )

    @property
    def is_known(self) -> bool:
        return all(is_known(operand.contents) for operand in self.operands)

    def part(self, index: int | None) -> Any:
        return self.run() if index is None else self.run()[index]

    def run(self, first: Tensor | None = None) -> Any:
        """Its result on the CPU. `first` replaces the first argument, for a write in place."""
        if self._results is None:
            args, kwargs = self._arguments
            with on_the_host(), torch.autocast("cpu", enabled=False):
                values = [*_values(args)] if first is None else [first, *_values(args[1:])]
                named = {name: _values(option) for name, option in kwargs.items()}
                # Random operators must repeat when a block is recomputed.
                with torch.random.fork_rng(devices=[]):
                    torch.default_generator.manual_seed(self._seed)
                    self._results = self._function(*values, **named)
        return self._results


def _values(kept: Any) -> Any:
    kind = type(kept)
    if kind is Operand:
        return kept.value()
    if kind is tuple or kind is list:
        return kind([_values(item) for item in kept])
    if kind is slice:
        return slice(*_values((kept.start, kept.stop, kept.step)))
    return kept
