"""How a job is to be run."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import TypeVar

import torch

T = TypeVar("T")


@dataclass
class Run:
    budget: int | str | None = None  # without one, the job does not use vramgov
    is_small: bool = False
    steps: int = 3
    uses_own_options: bool = False  # those of its library that save memory
    device: str = field(default_factory=lambda: "cuda" if torch.cuda.is_available() else "cpu")
    after_step: Callable[[], None] = lambda: None
    folder: str = "runs/jobs"  # for a trainer's output

    def size(self, small: T, real: T) -> T:
        return small if self.is_small else real

    def each_step(self) -> Iterator[int]:
        for step in range(self.steps):
            yield step
            self.after_step()

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device, torch.bfloat16, enabled=not self.is_small)
