"""What the rounds of one loop did, and whether they repeat."""

import itertools
import statistics
import time
from collections.abc import Hashable
from dataclasses import dataclass
from typing import NamedTuple

import torch

_RECENT = 5
_LONGEST_PERIOD = 8


@dataclass
class Activity:
    """Counts for the whole script."""

    work: int = 0  # the sum of calls of outermost modules, backward passes and steps
    calls_with_graph: int = 0
    backward_passes: int = 0
    steps: int = 0


class Round(NamedTuple):
    mark: int  # at its end
    ended: float
    items: int  # that the loop had taken by then
    live_bytes: int
    requested_bytes: int  # within it
    has_inner_loop: bool  # that was shortened, or ran through a loader


def memory_now() -> tuple[int, int]:
    """The bytes in use, and all that have ever been requested."""
    requested = torch.cuda.memory_stats_as_nested_dict().get("requested_bytes")
    return (requested["all"]["current"], requested["all"]["allocated"]) if requested else (0, 0)


class History(list[Round]):
    def __init__(self) -> None:
        self._kinds: set[Hashable] = set()
        self._last_new = 0
        self._modules: Hashable = None
        self.calls_the_same = False  # modules as the round before

    def add(self, round_: Round, modules: Hashable, size_bytes: int) -> None:
        self.calls_the_same, self._modules = modules == self._modules, modules
        if (kind := (modules, size_bytes)) not in self._kinds:
            self._kinds.add(kind)
            self._last_new = len(self)
        self.append(round_)

    @property
    def repeats(self) -> bool:
        """The later half has brought no new kind of round."""
        return len(self) > max(2 * self._last_new, self._last_new + 1)

    @property
    def is_of_epochs(self) -> bool:
        return len(self) > 1 and self[-1].has_inner_loop and self[-2].has_inner_loop

    @property
    def age_seconds(self) -> float:
        return time.monotonic() - self[0].ended

    @property
    def round_seconds(self) -> float:
        ends = [round_.ended for round_ in self[-_RECENT - 1 :]]
        return statistics.median(b - a for a, b in itertools.pairwise(ends))

    @property
    def items_per_round(self) -> float:
        return (self[-1].items - self[0].items) / (len(self) - 1) if len(self) > 1 else 1

    def added_bytes(self, back: int = 0, rounds: int = 1) -> int:
        """By so many rounds, which end `back` rounds before the last."""
        return self[-1 - back].live_bytes - self[-1 - back - rounds].live_bytes

    def period(self, within: int) -> int | None:
        """The fewest rounds that have added the same three times, within the last ones."""
        for rounds in range(1, min(within // 3, _LONGEST_PERIOD) + 1):
            if len({self.added_bytes(back * rounds, rounds) for back in range(3)}) == 1:
                return rounds
        return None

    def rounds_freed_at_once(self, round_bytes: int) -> int:
        """The most rounds' growth that one round has freed, as when a list is emptied."""
        freed = (-self.added_bytes(back) for back in range(len(self) - 1))
        counts = (size // round_bytes for size in freed if size > 0 and size % round_bytes == 0)
        return max((count for count in counts if count <= len(self)), default=0)
