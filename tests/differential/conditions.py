"""How much memory a run has."""

from dataclasses import dataclass

import vramgov

MAX_MICRO_BATCH = 5


@dataclass(frozen=True)
class Condition:
    name: str
    share: float | None = None  # of plain PyTorch's activations, that the budget has room for
    first_step: int = 0  # of the budget
    is_capped: bool = False
    is_least: bool = False
    has_host_memory: bool = True

    @property
    def is_pressure(self):
        return self.share is not None or self.is_least


PLENTY = Condition("plenty")
CAPPED = Condition("capped", is_capped=True)
BUDGET = Condition("budget", share=0.55)
# The forward pass fits, so memory runs out when the function has had its effects.
TIGHT = Condition("tight", share=0.93)
LATE = Condition("late", share=0.55, first_step=2)
# For wrap. The CPU's planner prefers offloading, so it recomputes only without host memory.
OFFLOAD = Condition("offload", is_least=True)
RECOMPUTE = Condition("recompute", is_least=True, has_host_memory=False)


class Memory:
    """A condition in bytes, for a run whose plain twin has been measured."""

    def __init__(self, condition, plain, held_bytes):
        self._condition = condition
        self._budget = "min" if condition.is_least else None
        if condition.share is not None:
            activation_bytes = int(condition.share * (plain.peak_bytes - plain.resting_bytes))
            self._budget = held_bytes + plain.resting_bytes + activation_bytes

    @property
    def options(self):
        """Those that a governor or `wrap` starts with."""
        options = {"budget": None if self._condition.first_step else self._budget}
        if self._condition.is_capped:
            options["policy"] = vramgov.Policy(max_micro_batch=MAX_MICRO_BATCH)
        if not self._condition.has_host_memory:
            options["host_budget"] = "1KiB"
        return options

    def new_budget(self, step):
        """The budget that begins with this step, if one does."""
        return self._budget if step and step == self._condition.first_step else None
