"""A governor's use of savings: they come when splitting is not enough, and go when it is."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import nn
from torch.optim import Optimizer

from .. import _core
from .._core import Aim, Demand
from .._memory import Memory
from .._memory.oom import is_out_of_memory, release_frames
from .executor import PlanExecutor, executor_of
from .iteration import BlockCall
from .summary import summarise

log = logging.getLogger("vramgov")


@dataclass
class SavingsState:
    """What the savings know of one function on one kind of batch."""

    planner: _core.Planner | None = None
    visits: list[BlockCall] = field(default_factory=list)
    profile_scaler: _core.ProfileScaler = field(default_factory=_core.ProfileScaler)
    plan: _core.SavingsPlan | None = None  # the last one followed

    @property
    def piece_samples(self) -> int:
        return self.plan.piece_samples if self.plan else 0


class SavingsManager:
    def __init__(
        self, model: nn.Module, optimizer: Optimizer | None, device: torch.device, memory: Memory
    ) -> None:
        self._parts = model, optimizer, device, memory
        self._executor: PlanExecutor | None = None
        self.is_stranded = False  # with weights away that must be on the device

    @property
    def executor(self) -> PlanExecutor | None:
        """Nothing while the model is as the user made it."""
        executor = self._executor
        return executor if executor and executor_of(executor.model) is executor else None

    def engage(self) -> PlanExecutor:
        if self.executor is None:
            self._executor = self._executor or PlanExecutor(*self._parts)
            self._executor.install()
        assert self._executor is not None
        return self._executor

    def require_room(self, room_bytes: int) -> None:
        """Raises `DoesNotFit`, before anything has moved, if the host is too small to help."""
        self._executor = self._executor or PlanExecutor(*self._parts)
        self._executor.sizes.require_room(room_bytes)

    def disengage(self) -> bool:
        """False if the weights do not fit the device, and so stay where they are."""
        executor = self.executor
        return executor is None or (not self.is_stranded and _fits(executor.remove))

    def forget(self) -> None:
        """The model's parameters have changed. A new saver takes over the weights that are away."""
        executor = None if self.disengage() else self.executor
        self._executor = None
        if executor is not None:
            executor.abandon()
            self.is_stranded = not _fits(self.engage().arrive)
        if self.is_stranded:
            raise _core.DoesNotFit(
                "The model's parameters have changed, and those that must now stay on the device "
                "do not fit it. Train fewer, or give them all to one of torch's own optimizers."
            )

    def survey(
        self, state: SavingsState, demand: Demand, aim: Aim, run: Callable[[int], bool]
    ) -> None:
        """`run` tries so many samples, undoes them, and says whether they fitted."""
        measure = partial(self._measure, state, demand, run)
        if any(map(measure, state.profile_scaler.begin_survey(demand))):
            piece_samples = self._best_plan(state, demand, aim).piece_samples
            state.plan = None
            if samples := state.profile_scaler.second_survey(demand, piece_samples):
                measure(samples)

    def _measure(
        self, state: SavingsState, demand: Demand, run: Callable[[int], bool], samples: int
    ) -> bool:
        executor = self.engage()
        executor.room_bytes = demand.room_bytes
        executor.survey()
        try:
            blocks = len(executor.passes.blocks)
            fits = run(samples)
            if fits and len(executor.passes.blocks) > blocks:
                fits = run(samples)
        finally:
            executor.leave_device()
        if fits:
            state.planner, state.visits = executor.planner, executor.visits
            state.profile_scaler.surveyed(samples, demand.elements_per_sample)
        return fits and state.planner is not None

    def _best_plan(self, state: SavingsState, demand: Demand, aim: Aim) -> _core.SavingsPlan:
        assert state.planner is not None
        situation = self.engage().situation(demand.room_bytes)
        return state.planner.follow(state.profile_scaler.sized(situation, demand), aim)

    def follow(self, state: SavingsState, demand: Demand, aim: Aim) -> bool:
        """Puts the best plan into effect, and says whether that is a new one."""
        plan, executor = self._best_plan(state, demand, aim), self.engage()
        is_new = state.plan is None or not plan.does_the_same_as(state.plan)
        state.plan = plan
        if executor.visits is not state.visits:
            executor.visits, executor.plan = state.visits, None
        is_plain = plan.fits and plan.saves_nothing and self.disengage()
        # A neighbour may be quicker than the weights.
        if not (is_plain or (plan.fits and _fits(partial(executor.follow, plan)))):
            executor.leave_device()
        if is_new:
            log.debug("New plan:\n%s", summarise(executor) or "No savings.")
        return is_new


def _fits(move: Callable[[], object]) -> bool:
    try:
        move()
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error, refused=False):
            raise
        release_frames(error)
        return False
    return True
