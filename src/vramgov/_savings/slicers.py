"""A model's optimizers, each with its slicer."""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial

from torch import Tensor
from torch.optim import Optimizer

from .._memory import Memory
from .mover import Mover
from .slices import Slicer

Optimizers = Optimizer | Sequence[Optimizer] | None


def listed(optimizers: Optimizers) -> list[Optimizer]:
    if isinstance(optimizers, list | tuple):
        return [*optimizers]
    return [] if optimizers is None else [optimizers]  # type: ignore[list-item]


class Slicers:
    """A parameter that no optimizer has is judged as the first one's are."""

    def __init__(self, optimizers: list[Optimizer], mover: Mover, memory: Memory) -> None:
        make = partial(Slicer, mover=mover, memory=memory)
        self.each = [*map(make, optimizers)] or [make(None)]
        pairs = [
            (weight, slicer)
            for slicer in self.each
            for weight in {weight for group in slicer.groups for weight in group["params"]}
        ]
        self._of, self._counts = dict(pairs), Counter(weight for weight, _ in pairs)

    @property
    def can_slice(self) -> bool:
        return any(slicer.can_slice for slicer in self.each)

    @property
    def obstacle(self) -> str:
        return next((slicer.obstacle for slicer in self.each if slicer.obstacle), "")

    def of(self, weight: Tensor) -> Slicer:
        return self._of.get(weight, self.each[0])

    def can_step(self, weight: Tensor) -> bool:
        """While it lives in host memory."""
        return self._counts[weight] == 1 and self._of[weight].can_slice

    def plain_bytes(self, trained: list[Tensor]) -> int:
        return max(slicer.plain_bytes(own) for slicer, own in self._shares(trained))

    def least_bytes(self, trained: list[Tensor], can_leave: Callable[[Tensor], bool]) -> int:
        return max(
            slicer.least_bytes(own, can_leave) if slicer.can_slice else slicer.plain_bytes(own)
            for slicer, own in self._shares(trained)
        )

    def _shares(self, trained: list[Tensor]) -> list[tuple[Slicer, list[Tensor]]]:
        if len(self.each) == 1:
            return [(self.each[0], trained)]
        return [(slicer, [it for it in trained if self.of(it) is slicer]) for slicer in self.each]
